"""The system's Chromium, which reaches nothing but loopback."""

import shutil

_OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_UNWANTED = [
    # This list replaces Playwright's own, which has these for the same reason: they use the network.
    *("MediaRouter", "DialMediaRouteProvider", "OptimizationHints", "NetworkTimeServiceQuerying", "HttpsUpgrades"),
    *("Translate", "LensOverlay", "AimEnabled", "PreconnectToSearch", "PaintHolding"),
    # Each of these starts a process for a window that nobody sees.
    *("SpareRendererForSitePerProcess", "InitialWebUI", "PreloadTopChromeWebUI", "WebUIReloadButton"),
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
]
_LEAN = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--in-process-gpu",
    f"--disable-features={','.join(_UNWANTED)}",
]


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE + _LEAN)
