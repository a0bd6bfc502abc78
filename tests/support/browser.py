"""Real JupyterLab, started by `sacnb lab` on loopback, in a real Chromium."""

import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
from playwright.sync_api import sync_playwright

from sacnb.lab.timing.worker_main import kill_tree
from sacnb.unity.sockets import free_port

CHROMIUM = os.environ.get("SACNB_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@contextmanager
def jupyter_lab(folder, program=(sys.executable, "-m", "sacnb")):
    """Yields the server's process and the address that it prints for the user."""
    port = free_port()
    token = secrets.token_hex(8)
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    settings = folder / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}', encoding="utf-8")
    own = {f"JUPYTERLAB_{name.upper()}_DIR": str(folder / name) for name in ("settings", "workspaces")}
    with (folder / "server.log").open("wb") as log:
        command = [*program, "lab", *flags, *OFFLINE, "--LabApp.expose_app_in_browser=True"]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | own)
    try:
        for _ in range(300):
            with (
                suppress(OSError),
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/api"),
            ):
                break
            time.sleep(0.2)
        yield server, f"http://127.0.0.1:{port}/?token={token}"
    finally:
        with suppress(psutil.Error):
            kill_tree(psutil.Process(server.pid))
        server.wait()


@contextmanager
def browser_page(address, width=1366, height=768):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        page.goto(address)
        yield page


def wait_for_kernel(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")


def command(page, name, **arguments):
    """What a menu entry of JupyterLab does. It does not wait for the command to end."""
    page.evaluate("([name, given]) => { window.jupyterapp.commands.execute(name, given) }", [name, arguments])


def open_notebook(page, name):
    wait_for_kernel(page)
    command(page, "docmanager:open", path=f"notebooks/{name}")
    page.wait_for_function("name => window.jupyterapp.shell.currentWidget?.title.label === name", arg=name)
    wait_for_kernel(page)


def show_dashboard(page):
    wait_for_kernel(page)
    page.locator(".jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    button(page, "Run").wait_for()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True).and_(within.locator(".widget-button"))


def panels(page):
    return page.locator(".sacnb-panel")


def plot(within):
    return within.locator("img.widget-image").first
