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
from typing import Any, TypedDict

from anywidget import AnyWidget
from traitlets import Bool, Tuple, Unicode

from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError
from sacnb.core.files import MEGABYTE, prefix_errors, read_limited, write_atomically

from ..readers.run_folder import READ_FILES

KINDS = {".zip": "run", ".yaml": "config", ".yml": "config", ".demo": "demo", ".json": "run", ".pt": "checkpoint"}
FOLDER = Path("uploads")
MAX_ENTRIES = 10_000
MAX_UNPACKED_MEGABYTES = 2048


class File(TypedDict, total=False):
    """An uploaded file. Before it is sent, it has a size and no content."""

    name: str
    size: int
    content: bytes | bytearray


Files = Sequence[File]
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
    """Return a file's name without folders, and with its suffix in lower case."""
    path = PureWindowsPath(file["name"])
    return path.stem + path.suffix.lower()


def by_kind(files: Files) -> dict[str, list[File]]:
    """Group files by the path field that they fill; raise on an unknown type. Only demos may be several."""
    kinds: dict[str, list[File]] = {}
    for file in files:
        if not (kind := KINDS.get(Path(_name(file)).suffix)):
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


def store_tree(files: Files) -> Path:
    """Store files whose names are relative paths, and return the folder that contains them all."""
    contents = {_inside(file["name"]): bytes(file["content"]) for file in files}
    tops = {name.parts[0] if name.parts[1:] else "" for name in contents}
    return _written(contents) / (tops.pop() if len(tops) == 1 else "")


def _unpacked(archive: File, folder: str) -> Files:
    """Return the zip's files that the run readers use, under `folder`; raise if the zip is invalid or too large."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive["content"])) as packed:
            if len(entries := packed.infolist()) > MAX_ENTRIES:
                raise InputError(f"it has more than {MAX_ENTRIES:,} entries")
            wanted = [entry for entry in entries if re.search(READ_FILES, _inside(entry.filename).as_posix())]
            if sum(entry.file_size for entry in wanted) > MAX_UNPACKED_MEGABYTES * MEGABYTE:
                raise InputError(f"it unpacks to more than {MAX_UNPACKED_MEGABYTES:,} MB")
            if not wanted:
                raise InputError("it holds no file of a run")
            return [{"name": f"{folder}/{entry.filename}", "content": packed.read(entry)} for entry in wanted]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        raise InputError(f"{_name(archive)}: {error}") from None


def store(files: Files) -> Path:
    """Store uploads of one kind. Return a single file's path, or the folder of several files or an unpacked zip."""
    first = Path(_name(files[0]))
    if first.suffix == ".zip":
        return store_tree(_unpacked(files[0], first.stem))  # a run is named after its folder, which a zip may lack
    folder = _written({Path(_name(file)): bytes(file["content"]) for file in files})
    return folder if files[1:] else folder / first


def opened(path: str) -> str:
    """Unpack a zip as an upload is unpacked, and return its folder. Any other path is returned as it is."""
    if not path.lower().endswith(".zip"):
        return path
    with prefix_errors(path):
        return str(store([{"name": path, "content": read_limited(path, MAX_UPLOAD_MEGABYTES)}]))


class Upload(AnyWidget):
    """A button that uploads files or a folder in chunks.

    `value` is the latest upload's files, and `refusal` says why an upload was rejected.
    """

    _esm = SCRIPT
    accept = Unicode(",".join(KINDS)).tag(sync=True)
    takes_folder = Bool().tag(sync=True)  # if so, only run files are sent, named by their paths
    read_files = Unicode(READ_FILES).tag(sync=True)
    value = Tuple()
    refusal = Unicode()

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self._arriving: list[File] = []
        self.on_msg(self._receive)

    def _begin(self, files: Files) -> None:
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

    def _receive(self, widget: object, message: NamedValues, buffers: Sequence[bytes]) -> None:
        """Handle one message from the browser, and reply so that it sends the next."""
        self.refusal = ""
        try:
            if message["step"] == "begin":
                self._begin(message["files"])
            elif message["step"] == "piece":
                self._arriving[message["index"]]["content"] += buffers[0]
            elif message["step"] == "end":
                self.value = ()  # so that uploading the same files again notifies observers
                self.value = tuple(self._arriving)  # an observer that cannot store the files raises
            else:
                raise InputError(f"the browser could not read the file ({message['reason']})")
        except InputError as error:
            self.refusal = f"Not uploaded: {error}"
        self.send({"accepted": not self.refusal})
