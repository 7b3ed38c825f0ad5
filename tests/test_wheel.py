import os
import subprocess
import sys
import zipfile

from tests.sweeps import ROOT


def test_the_wheel_includes_its_configs_and_templates(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "algorithms",
        "harness",
    }
    for template in (ROOT / "harness" / "report" / "templates").iterdir():
        assert (site / template.relative_to(ROOT)).is_file()

    (tmp_path / "conf" / "sweep").mkdir(parents=True)  # the user's own, which must not shadow ours
    script = (
        "from harness.cli.main import main; from harness.config.catalog import PACKAGED_CONF;"
        "print(PACKAGED_CONF); main(['+sweep=hastie', '--cfg', 'job', '-p', 'n_estimators'])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
    )
    assert output.splitlines() == [str(site / "harness" / "conf"), "- 1", "- 400"]
