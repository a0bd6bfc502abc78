"""An upload button for large files. ipywidgets' sends each as one message, which Jupyter drops above 10 MB."""

from collections.abc import Sequence
from typing import Any

import anywidget
import traitlets

from sacnb.errors import InputError
from sacnb.files import MEGABYTE
from sacnb.view.panels.stored import KINDS, File, by_kind
from sacnb.workloads.run_folder import READ_FILES

MAX_MEGABYTES = 1024  # of the files chosen at once
SCRIPT = """
const PIECE = 4 * 2 ** 20;

function render({ model, el }) {
  const isFolder = model.get("takes_folder"), label = isFolder ? "Pick a run's folder" : "Upload";
  const input = Object.assign(document.createElement("input"), { type: "file", multiple: true, hidden: true });
  const button = Object.assign(document.createElement("button"), { textContent: label });
  Object.assign(input, isFolder ? { webkitdirectory: true } : { accept: model.get("accept") });
  const nameOf = (file) => (isFolder ? file.webkitRelativePath : file.name);
  const isRead = (file) => !isFolder || new RegExp(model.get("read_files")).test(nameOf(file));
  button.className = "jupyter-widgets jupyter-button widget-button";
  button.onclick = () => input.click();
  el.append(button, input);

  let awaiting;
  model.on("msg:custom", (reply) => awaiting?.(reply));
  const ask = (message, buffers) => new Promise((answer) => {
    awaiting = answer;
    model.send(message, undefined, buffers);
  });

  async function send(files) {
    const reply = await ask({ step: "begin", files: files.map((file) => ({ name: nameOf(file), size: file.size })) });
    if (!reply.accepted) return;
    for (const [index, file] of files.entries()) {
      for (let start = 0; start < file.size; start += PIECE) {
        button.textContent = `File ${index + 1}: ${Math.round((100 * start) / file.size)}%`;
        await ask({ step: "piece", index }, [await file.slice(start, start + PIECE).arrayBuffer()]);
      }
    }
    await ask({ step: "end" });
  }

  input.onchange = async () => {
    button.disabled = true;
    await send([...input.files].filter(isRead)).catch((error) => ask({ step: "failed", reason: error.message }));
    Object.assign(button, { disabled: false, textContent: label });
    input.value = "";
  };
}

export default { render };
"""


class Upload(anywidget.AnyWidget):
    """`value` holds the files of the latest upload, and `refusal` says why one was not taken."""

    _esm = SCRIPT
    accept = traitlets.Unicode(",".join(KINDS)).tag(sync=True)
    takes_folder = traitlets.Bool().tag(sync=True)  # then names are paths within it, and only what is read is sent
    read_files = traitlets.Unicode(READ_FILES).tag(sync=True)
    value = traitlets.Tuple()
    refusal = traitlets.Unicode()

    def __init__(self, takes_folder: bool = False) -> None:
        super().__init__(takes_folder=takes_folder)
        self._arriving: list[dict[str, Any]] = []
        self.on_msg(self._receive)

    def _begin(self, files: Sequence[File]) -> None:
        if not self.takes_folder:
            by_kind(files)
        elif not files:
            raise InputError("that folder holds no file of a run")
        if (megabytes := sum(file["size"] for file in files) / MEGABYTE) > MAX_MEGABYTES:
            raise InputError(f"{megabytes:,.0f} MB is past the limit of {MAX_MEGABYTES:,} MB: type the path instead")
        self._arriving = [{"name": file["name"], "content": bytearray()} for file in files]

    def _receive(self, widget: object, message: dict[str, Any], buffers: Sequence[bytes]) -> None:
        self.refusal = ""
        try:
            if message["step"] == "begin":
                self._begin(message["files"])
            elif message["step"] == "piece":
                self._arriving[message["index"]]["content"] += buffers[0]
            elif message["step"] == "end":
                self.value = ()  # so that the same files count again
                self.value, self._arriving = tuple(self._arriving), []
            else:
                raise InputError(f"the browser could not read the file ({message['reason']})")
        except InputError as error:
            self.refusal = f"Not uploaded: {error}"
        self.send({"accepted": not self.refusal})
