from pathlib import Path

from checkpoints.files import verify_files
from checkpoints.model_files import has_vocabulary, is_adapter
from checkpoints.publishing.receipt import read_receipt
from checkpoints.run_folder import RunFolder
from checkpoints.store import is_checkpoint, verify_checkpoint
from flows.terminal import say
from grpo.errors import BadInput, Damaged


def main(path: Path) -> None:
    if not path.is_dir():
        raise BadInput(f"There is no folder {path}.")
    run, folders = RunFolder(path), [path]
    if run.record_file.exists():
        folders = [*map(run.checkpoints.path, run.checkpoints.steps()), *filter(Path.exists, [run.model])]
        if not folders:
            raise BadInput(f"{path} holds no checkpoint and no model yet.")
    damage = []
    for folder in folders:
        try:
            say(f"{folder} is whole: {_verified(folder)}.")
        except Damaged as error:
            damage.append(str(error))
    if damage:
        raise Damaged("\n".join(damage))


def _verified(folder: Path) -> str:
    if is_checkpoint(folder):
        manifest = verify_checkpoint(folder)
        if not has_vocabulary(folder / "base"):
            raise Damaged(f"{folder} has no tokenizer: base/tokenizer.json is missing.")
        return f"the checkpoint of step {manifest.step}, whose {len(manifest.files)} files match their hashes"
    if receipt := read_receipt(folder):
        verify_files(folder, receipt.files)
    hashes = "its files match their hashes" if receipt else "it has no hashes to compare"
    kind = "an adapter" if is_adapter(folder) else "a model"
    tensors = receipt.tensors if receipt and receipt.vouches_for(folder) else _loadable_tensors(folder)
    return f"{kind} with all of its {tensors} tensors, finite; {hashes}"


def _loadable_tensors(folder: Path) -> int:
    from checkpoints.publishing.gate import require_loadable, require_tokenizer

    tensors = require_loadable(folder)
    if not is_adapter(folder):
        require_tokenizer(folder)
    return tensors
