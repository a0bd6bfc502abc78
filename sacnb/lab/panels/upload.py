"""An upload button for large files, and storage for the uploads.

ipywidgets' button sends a file as one message, which Jupyter drops above 10 MB, so this one sends chunks.
Uploads are stored in a folder named by their hash, so that exported code can find them again.
"""

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import anywidget
import traitlets

from sacnb.core.errors import InputError
from sacnb.core.files import MEGABYTE, write_atomically

from ..readers.run_folder import READ_FILES

KINDS = {".zip": "run", ".yaml": "config", ".yml": "config", ".demo": "demo", ".json": "run", ".pt": "checkpoint"}
FOLDER = Path("uploads")
MOST_ENTRIES = 10_000
MOST_UNPACKED_MEGABYTES = 2048
File = Mapping[str, Any]  # "name", and either "size" or "content"
MAX_UPLOAD_MEGABYTES = 1024  # in total, per upload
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


def _name(file: File) -> str:
    return PureWindowsPath(file["name"]).name


def by_kind(files: Sequence[File]) -> dict[str, list[File]]:
    """Group files by the path field that they fill; raise on an unknown type. Only demos may be several."""
    kinds: dict[str, list[File]] = {}
    for file in files:
        if not (kind := KINDS.get(Path(_name(file)).suffix.lower())):
            raise InputError(f"{_name(file)}: upload a .yaml, .demo, .json or .pt file, or a run as a .zip")
        kinds.setdefault(kind, []).append(file)
    for kind, group in kinds.items():
        if len(group) > 1 and kind != "demo":
            raise InputError(f"{' and '.join(map(_name, group))} would each be the {kind}: upload one of them")
    return kinds


def _written(contents: Mapping[Path, bytes]) -> Path:
    """Write the files into a folder named by their hash, and return the folder."""
    digest = hashlib.sha256()
    for name in sorted(contents):
        digest.update(name.as_posix().encode() + hashlib.sha256(contents[name]).digest())
    folder = FOLDER / digest.hexdigest()[:12]
    for name, content in contents.items():
        write_atomically(folder / name, content)
    return folder


def _inside(name: str) -> Path:
    """Return `name` as a relative path; raise if it could escape its folder. Windows backslashes are accepted."""
    path = PureWindowsPath(name)
    if path.anchor or any(not part.strip(". ") or ":" in part or "\0" in part for part in path.parts):
        raise InputError(f"{name!r} would lie outside its own folder")
    return Path(*path.parts)


def store_tree(files: Sequence[File]) -> Path:
    """Store files whose names are relative paths, and return the folder that contains them all."""
    contents = {_inside(file["name"]): bytes(file["content"]) for file in files}
    tops = {name.parts[0] if name.parts[1:] else "" for name in contents}
    return _written(contents) / (tops.pop() if len(tops) == 1 else "")


def _unpacked(archive: File) -> list[File]:
    """Return the files in a zip that the run readers use; raise if it is invalid or too large."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive["content"])) as packed:
            if len(entries := packed.infolist()) > MOST_ENTRIES:
                raise InputError(f"it has more than {MOST_ENTRIES:,} entries")
            wanted = [entry for entry in entries if re.search(READ_FILES, _inside(entry.filename).as_posix())]
            if sum(entry.file_size for entry in wanted) > MOST_UNPACKED_MEGABYTES * MEGABYTE:
                raise InputError(f"it unpacks to more than {MOST_UNPACKED_MEGABYTES:,} MB")
            if not wanted:
                raise InputError("it holds no file of a run")
            return [{"name": entry.filename, "content": packed.read(entry)} for entry in wanted]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        raise InputError(f"{_name(archive)}: {error}") from None


def store(files: Sequence[File]) -> Path:
    """Store uploads of one kind. Return a single file's path, or the folder of several files or an unpacked zip."""
    names = [(name := Path(_name(file))).with_suffix(name.suffix.lower()) for file in files]
    if names[0].suffix == ".zip":
        inside = _unpacked(files[0])  # a run is named after its folder, which an archive may lack
        return store_tree([{**file, "name": f"{names[0].stem}/{file['name']}"} for file in inside])
    folder = _written({name: bytes(file["content"]) for name, file in zip(names, files, strict=True)})
    return folder if names[1:] else folder / names[0]


class Upload(anywidget.AnyWidget):
    """A button that uploads files or a folder in chunks.

    `value` is the latest upload's files, and `refusal` says why an upload was rejected.
    """

    _esm = SCRIPT
    accept = traitlets.Unicode(",".join(KINDS)).tag(sync=True)
    takes_folder = traitlets.Bool().tag(sync=True)  # if so, only run files are sent, named by their paths
    read_files = traitlets.Unicode(READ_FILES).tag(sync=True)
    value = traitlets.Tuple()
    refusal = traitlets.Unicode()

    def __init__(self, takes_folder: bool = False) -> None:
        super().__init__(takes_folder=takes_folder)
        self._arriving: list[dict[str, Any]] = []
        self.on_msg(self._receive)

    def _begin(self, files: Sequence[File]) -> None:
        """Check the announced files, and make a buffer for each."""
        if not self.takes_folder:
            by_kind(files)
        elif not files:
            raise InputError("that folder holds no file of a run")
        if (megabytes := sum(file["size"] for file in files) / MEGABYTE) > MAX_UPLOAD_MEGABYTES:
            raise InputError(
                f"{megabytes:,.0f} MB is past the limit of {MAX_UPLOAD_MEGABYTES:,} MB: type the path instead"
            )
        self._arriving = [{"name": file["name"], "content": bytearray()} for file in files]

    def _receive(self, widget: object, message: dict[str, Any], buffers: Sequence[bytes]) -> None:
        """Handle one message from the browser, and reply so that it sends the next."""
        self.refusal = ""
        try:
            if message["step"] == "begin":
                self._begin(message["files"])
            elif message["step"] == "piece":
                self._arriving[message["index"]]["content"] += buffers[0]
            elif message["step"] == "end":
                self.value = ()  # so that uploading the same files again notifies observers
                self.value = tuple(self._arriving)
                self._arriving = []
            else:
                raise InputError(f"the browser could not read the file ({message['reason']})")
        except InputError as error:
            self.refusal = f"Not uploaded: {error}"
        self.send({"accepted": not self.refusal})
