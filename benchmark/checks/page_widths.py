"""Open the built manual in Chromium with no network, and list whatever does not fit a wide or a narrow window.

    zensical build --strict && python -m benchmark.checks.page_widths

No equation may be cut off, and no page may scroll sideways. A table must fit the wide window whole, and may scroll in
its own box in the narrow one. Search must find a page. A request for anything outside the site is blocked, and counts
as a fault. Needs `pip install playwright`, and Chromium on the PATH.
"""

import argparse
import functools
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

WIDE, NARROW = 1400, 400
QUIET_BROWSER = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NO_OTHER_HOST = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"  # for what a route cannot see
SEARCHED_WORD, FOUND_PAGE = "load_agent", "reference/python"

FIND_FAULTS = """async (tablesMustFit) => {
  await document.fonts.ready;
  const article = document.querySelector("article"), faults = [];
  const each = (selector) => [...article.querySelectorAll(selector)];
  const hidden = (box) => box.scrollWidth - box.clientWidth;
  const report = (fault, element, pixels) => {
    const text = element.querySelector("math")?.getAttribute("alttext") ?? element.textContent;
    if (pixels > 1) faults.push(`${fault} by ${Math.round(pixels)} px: ${text.replace(/\\s+/g, " ").slice(0, 90)}`);
  };
  for (const box of each("div.arithmatex")) {
    const left = Math.min(...[...box.querySelectorAll("mi, mn, mo")].map((sign) => sign.getBoundingClientRect().left));
    report("an equation is cut off", box, Math.max(hidden(box), box.getBoundingClientRect().left - left));
  }
  if (tablesMustFit) for (const box of each(".md-typeset__scrollwrap")) report("a table scrolls", box, hidden(box));
  for (const element of each("p, li, h1, h2, h3, h4, img, span.arithmatex")) {
    const right = element.getBoundingClientRect().right + hidden(element);
    if (!element.closest("table")) report("text leaves the page", element, right - document.body.clientWidth);
  }
  report("the page scrolls sideways", article, hidden(document.documentElement));
  for (const box of each(".arithmatex")) {
    if (box.querySelector("merror") || !box.querySelector("math")?.getBoundingClientRect().width) {
      faults.push(`an equation is not drawn: ${box.textContent.slice(0, 90)}`);
    }
  }
  for (const image of each("img")) if (!image.naturalWidth) faults.push(`an image is missing: ${image.src}`);
  return faults;
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def offline_tab(browser: Any, site: str, width: int, faults: list[str]) -> Any:
    """A tab that reaches only the site. It adds to `faults` whatever else is asked for, and whatever the site lacks."""

    def block(route: Any) -> None:
        faults.append(f"a request leaves the site: {route.request.url}")
        route.abort()

    def note_missing(response: Any) -> None:
        # The theme asks for a sitemap that only a site with a public address has.
        if response.status >= 400 and not response.url.endswith("/sitemap.xml"):
            faults.append(f"a file is missing: {response.url}")

    context = browser.new_context(viewport={"width": width, "height": 900})
    context.route(lambda url: not url.startswith(site), block)
    context.on("response", note_missing)
    return context.new_page()


def search_faults(tab: Any) -> list[str]:
    from playwright.sync_api import TimeoutError

    try:
        tab.locator(".md-search__button:visible, .md-header label[for=__search]:visible").first.click()
        tab.get_by_role("combobox").fill(SEARCHED_WORD)
        tab.locator(f"ol a[href*='{FOUND_PAGE}']").first.wait_for()
    except TimeoutError:
        return [f"a search for {SEARCHED_WORD} does not find {FOUND_PAGE}"]
    return []


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", help="such as `index` or `algorithms/ppo`; all of them by default")
    parser.add_argument("--site", type=Path, default=Path("site"), help="the built site")
    parser.add_argument("--screenshots", type=Path, help="save a picture of each page in this folder")
    parser.add_argument("--browser", default=shutil.which("chromium"), help="the path of Chromium or Chrome")
    options = parser.parse_args()
    folders = [path.parent.relative_to(options.site).as_posix() for path in sorted(options.site.rglob("index.html"))]
    built = ["index" if folder == "." else folder for folder in folders]
    if not built or set(options.pages) - set(built):
        parser.error(f"{options.site} lacks {options.pages or 'pages'}. Run `zensical build` first.")
    options.pages = options.pages or built
    return options


def main() -> None:
    options = read_options()
    from playwright.sync_api import sync_playwright

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=str(options.site)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    site, fault_count = f"http://127.0.0.1:{server.server_port}/", 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=options.browser, args=[*QUIET_BROWSER, NO_OTHER_HOST])
        for width in (WIDE, NARROW):
            faults: list[str] = []
            tab = offline_tab(browser, site, width, faults)
            for page in options.pages:
                tab.goto(site + ("" if page == "index" else f"{page}/"))
                faults.extend(tab.evaluate(FIND_FAULTS, width == WIDE))
                if options.screenshots:
                    tab.screenshot(path=options.screenshots / f"{page.replace('/', '-')}-{width}.png", full_page=True)
                if page == options.pages[-1]:
                    faults.extend(search_faults(tab))
                while faults:
                    print(f"{page} at {width} px: {faults.pop(0)}", flush=True)
                    fault_count += 1
            tab.context.close()
    print(f"{fault_count} faults on {len(options.pages)} pages.")
    sys.exit(fault_count > 0)


if __name__ == "__main__":
    main()
