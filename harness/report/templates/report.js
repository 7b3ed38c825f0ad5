const nav = document.querySelector("nav");
const contentsButton = document.getElementById("contents");
const MAX_UNFILTERED_LINKS = 30;
const COPIED_MS = 1500;
const THEME_KEY = "boosting-harness-theme";

contentsButton.addEventListener("click", () => {
  contentsButton.setAttribute("aria-expanded", contentsButton.getAttribute("aria-expanded") === "false");
});

function scrollToAnchor(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let details = target?.closest("details"); details; details = details.parentNode.closest("details")) {
    details.open = true;
  }
  target?.scrollIntoView();
}

// MLflow shows the page in a sandboxed frame, where the browser will not follow a link to an anchor.
nav.addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash) return;
  if (window !== top) event.preventDefault();
  contentsButton.setAttribute("aria-expanded", false);
  scrollToAnchor(hash);
});
if (location.hash) scrollToAnchor(location.hash);

const linkFilter = nav.querySelector("input");
linkFilter.hidden = nav.querySelectorAll("a").length <= MAX_UNFILTERED_LINKS;
linkFilter.addEventListener("input", () => {
  const query = linkFilter.value.trim().toLowerCase();
  for (const item of nav.querySelectorAll("li")) item.hidden = !item.textContent.toLowerCase().includes(query);
});

const themeButton = document.getElementById("theme");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const getSystemTheme = () => (prefersDark.matches ? "dark" : "light");

// A sandboxed frame has no storage, so there the theme lasts only until a reload.
function loadTheme() {
  try {
    return localStorage.getItem(THEME_KEY) ?? getSystemTheme();
  } catch {
    return getSystemTheme();
  }
}

function saveTheme(theme) {
  try {
    if (theme === getSystemTheme()) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, theme);
  } catch {}
}

function applyTheme(theme) {
  document.documentElement.style.colorScheme = theme;
  themeButton.textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

themeButton.addEventListener("click", () => {
  const theme = document.documentElement.style.colorScheme === "dark" ? "light" : "dark";
  applyTheme(theme);
  saveTheme(theme);
});
prefersDark.addEventListener("change", () => applyTheme(loadTheme()));
applyTheme(loadTheme());

async function copyCode(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A sandboxed frame, as in MLflow or a notebook, has no clipboard permission.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

for (const block of document.querySelectorAll(".code")) {
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.addEventListener("click", async () => {
    button.textContent = (await copyCode(block.querySelector("code"))) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  block.append(button);
}
