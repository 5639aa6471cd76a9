"""Drives a stock Firefox over WebDriver BiDi. Playwright needs a build of its own, which no package registry has."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from websockets.sync.client import connect

from tests.helpers.serving import until


class Tab:
    def __init__(self, socket):
        self._socket = socket
        self._call("session.new", capabilities={})
        self._context = self._call("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, script):
        """Runs a script as if the user had just clicked. Returns its value, if that is a string, number or boolean."""
        target = {"context": self._context}
        reply = self._call("script.evaluate", expression=script, target=target, awaitPromise=True, userActivation=True)
        assert reply["type"] == "success", reply
        return reply["result"].get("value")

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self._socket.recv(120))
        assert reply["type"] == "success", reply
        return reply["result"]


@contextlib.contextmanager
def firefox_tab(firefox, pulseaudio, folder):
    """Keeps its profile in `folder`, and its downloads in `folder / "downloads"`. It looks up no host name."""
    (folder / "downloads").mkdir()
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder / "downloads"),
        "network.dns.disabled": True,
    }
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (folder / "user.js").write_text("".join(lines))
    log = folder / "log.txt"
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        home = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path must be short
        speaker = Path(home) / "speaker"
        environment = os.environ | {"HOME": home, "XDG_RUNTIME_DIR": home, "PULSE_SERVER": f"unix:{speaker}"}

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output, env=environment))
            stack.callback(process.terminate)

        # Firefox's audio clock runs only with a sound server. This one discards what it is given.
        modules = "--load=module-null-sink", f"--load=module-native-protocol-unix socket={speaker}"
        start(pulseaudio, "-n", "--exit-idle-time=-1", *modules)
        until(speaker.exists)
        start(firefox, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port=0")
        until(lambda: "BiDi listening" in log.read_text())
        address = re.search(r"ws://127\.0\.0\.1:\d+", log.read_text())[0]
        yield Tab(stack.enter_context(connect(f"{address}/session", proxy=None, max_size=None)))
