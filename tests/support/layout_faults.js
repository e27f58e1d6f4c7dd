// What a reader of this report could not see, at the present width and theme.
() => {
  const shown = selector => [...document.querySelectorAll(selector)].filter(each => each.getClientRects().length);
  const light = colour => colour.match(/[\d.]+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 765;
  const root = getComputedStyle(document.documentElement), isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const faults = shown("th, td, pre, h1, h2, figure text").filter(each => {
    const box = each.getBoundingClientRect();
    return box.left < 0 || box.right > innerWidth;
  }).map(each => `out of sight: ${each.textContent}`);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  if (light(root.backgroundColor) < 0.5 != isDark || light(root.color) > 0.5 != isDark) faults.push("wrong theme");
  for (const cell of shown("td").filter(each => each.textContent.startsWith("FAILED")))
    if (getComputedStyle(cell.parentNode).backgroundColor == "rgba(0, 0, 0, 0)") faults.push("a failure looks plain");
  if (shown("svg").some(each => getComputedStyle(each).touchAction != "auto")) faults.push("a chart takes swipes");
  return faults;
}
