"""An upload button for large files. ipywidgets' sends each as one message, which Jupyter drops above 10 MB."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import anywidget
import traitlets

from sacnb.errors import InputError
from sacnb.files import MEGABYTE, write_atomically

KINDS = {".yaml": "config", ".yml": "config", ".demo": "demo", ".json": "run", ".pt": "checkpoint"}
MAX_MEGABYTES = 1024  # of the files chosen at once
FOLDER = Path("uploads")
SCRIPT = """
const PIECE = 4 * 2 ** 20;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", multiple: true, hidden: true });
  const button = Object.assign(document.createElement("button"), { textContent: "Upload" });
  input.accept = model.get("accept");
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
    const reply = await ask({ step: "begin", files: files.map(({ name, size }) => ({ name, size })) });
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
    await send([...input.files]).catch((error) => ask({ step: "failed", reason: error.message }));
    Object.assign(button, { disabled: false, textContent: "Upload" });
    input.value = "";
  };
}

export default { render };
"""
File = Mapping[str, Any]  # its name, and its size or content


def _name(file: File) -> str:
    return PureWindowsPath(file["name"]).name


def by_kind(files: Sequence[File]) -> dict[str, list[File]]:
    """The files by the path that they fill. Only recordings may come several at once."""
    kinds: dict[str, list[File]] = {}
    for file in files:
        if not (kind := KINDS.get(Path(_name(file)).suffix.lower())):
            raise InputError(f"{_name(file)}: upload a .yaml, .demo, .json or .pt file")
        kinds.setdefault(kind, []).append(file)
    for kind, own in kinds.items():
        if len(own) > 1 and kind != "demo":
            raise InputError(f"{' and '.join(map(_name, own))} would each be the {kind}: upload one of them")
    return kinds


def store(files: Sequence[File]) -> Path:
    """The file, or for several their folder. It is named by their content, so exported code can find them again."""
    digest = hashlib.sha256()
    for file in sorted(files, key=_name):
        digest.update(_name(file).encode() + hashlib.sha256(file["content"]).digest())
    folder = FOLDER / digest.hexdigest()[:12]
    names = [Path(_name(file)) for file in files]
    paths = [
        write_atomically(folder / name.with_suffix(name.suffix.lower()), bytes(file["content"]))
        for name, file in zip(names, files, strict=True)
    ]
    return folder if len(paths) > 1 else paths[0]


class Upload(anywidget.AnyWidget):
    """`value` holds the files of the latest upload, and `refusal` says why one was not taken."""

    _esm = SCRIPT
    accept = traitlets.Unicode(",".join(KINDS)).tag(sync=True)
    value = traitlets.Tuple()
    refusal = traitlets.Unicode()

    def __init__(self) -> None:
        super().__init__()
        self._arriving: list[dict[str, Any]] = []
        self.on_msg(self._receive)

    def _begin(self, files: Sequence[File]) -> None:
        by_kind(files)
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
