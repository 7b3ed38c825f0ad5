import gc
import sys

from harness.cli.main import main
from harness.execution.process import GC_THRESHOLD

if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    status = main(sys.argv[1:])
    gc.freeze()  # spares the exit a collection of everything imported
    sys.exit(status)
