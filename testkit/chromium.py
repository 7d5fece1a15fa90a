"""The system's Chromium, which reaches nothing but loopback."""

import shutil

_OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
