"""Task instructions as vectors."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import functional

from deadreckon import files
from deadreckon.errors import InputError, require
from deadreckon.runtime.seeds import preserve_rng

_MODELS = {
    "bert": "google-bert/bert-base-cased",
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "clip": "openai/clip-vit-base-patch32",
}
_POOLING = 1  # Part of every cache key. A change in how tokens are pooled needs a new number.
_log = logging.getLogger("deadreckon")


def embed_tasks(
    instructions: Sequence[str],
    encoder: files.PathLike = "bert",
    *,
    centre: bool = False,
    offset: int = 0,
    width: int | None = None,
    truncate: bool = False,
    cache: bool = True,
) -> torch.Tensor:
    """One float32 vector for each instruction, as [tasks, width] on the CPU.

    A vector is the mean of the model's last hidden states, or CLIP's own text embedding. It
    depends on nothing but the model and that one instruction, unless it is centred.

    Args:
        encoder: "bert", "gpt2", "roberta", "clip", any Hugging Face name, a local folder, or
            "one-hot", which numbers the distinct instructions in order and needs no model.
        centre: Subtract the mean over these instructions. Raw embeddings of different tasks
            point in nearly the same direction.
        offset: For "one-hot": the first task's position, to follow an earlier set of tasks.
        width: For "one-hot": the vectors' length, to leave room for later tasks.
        truncate: Cut text that is too long for the model, which is otherwise an error.
        cache: Keep vectors on disk, so that next time the model is not even loaded.
    """
    texts = [] if isinstance(instructions, str) else list(instructions)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError("embed_tasks takes a list of instructions, none of them blank.")
    distinct = list(dict.fromkeys(texts))
    if encoder == "one-hot":
        table = _one_hot(len(distinct), offset, width)
    elif offset or width is not None:
        raise InputError("offset and width apply only to the 'one-hot' encoder.")
    else:
        table = _embed(distinct, _MODELS.get(str(encoder), str(encoder)), truncate, cache)
    row = {text: number for number, text in enumerate(distinct)}
    return (table - table.mean(0) if centre else table)[[row[text] for text in texts]]


def _one_hot(count: int, offset: int, width: int | None) -> torch.Tensor:
    width = offset + count if width is None else width
    if not 0 <= offset <= width - count:
        raise InputError(f"{count} tasks from offset {offset} do not fit in a width of {width}.")
    return functional.one_hot(torch.arange(offset, offset + count), width).float()


def _embed(texts: list[str], name: str, truncate: bool, cache: bool) -> torch.Tensor:
    identity = [_POOLING, name, truncate, _contents(Path(name))]
    vectors, model = [], None
    for text in texts:
        key = hashlib.sha256(json.dumps([identity, text]).encode()).hexdigest()
        path = files.cache_folder("embeddings") / f"{key}.json"
        vector = _cached(path) if cache else None
        if vector is None:
            model = model or _TextModel(name)
            vector = model.embed(text, truncate)
            if cache:
                _store(path, vector)
        vectors.append(vector)
    return torch.stack(vectors)


def _contents(folder: Path) -> list[object]:
    """What tells a local model from the one that was in the same folder before."""
    if not folder.is_dir():
        return []
    stats = {str(path.resolve()): path.stat() for path in sorted(folder.iterdir())}
    return [[name, stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()]


def _cached(path: Path) -> torch.Tensor | None:
    try:
        return torch.tensor(files.read_json(path), dtype=torch.float32)
    except (ValueError, TypeError):
        return None


def _store(path: Path, vector: torch.Tensor) -> None:
    try:
        files.write_json(path, vector.tolist())
    except OSError as error:
        _log.warning("Cannot cache an embedding in %s: %s.", path.parent, error.strerror)


class _TextModel:
    def __init__(self, name: str) -> None:
        transformers = require("transformers", "text")
        safely = {"trust_remote_code": False}
        try:
            with preserve_rng():  # Layers that the file lacks are drawn at random, and not used.
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
                config = transformers.AutoConfig.from_pretrained(name, **safely)
                projected = "CLIPTextModelWithProjection" in (config.architectures or ())
                kind = "CLIPTextModelWithProjection" if projected else "AutoModel"
                model = getattr(transformers, kind).from_pretrained(name, **safely)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load the text encoder {name!r}: {str(error).splitlines()[0]} Use "
                f"{', '.join(_MODELS)}, one-hot, a Hugging Face name or a local folder."
            ) from error
        self._name = name
        self._model = (model.get_encoder() if config.is_encoder_decoder else model).float().eval()
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._limit = min(self._tokenizer.model_max_length, positions or 10**9)

    @torch.no_grad()
    def embed(self, text: str, truncate: bool) -> torch.Tensor:
        """One text at a time: with no padding and no neighbours, nothing else can affect it."""
        cutting = {"truncation": True, "max_length": self._limit} if truncate else {}
        tokens = self._tokenizer(text, return_tensors="pt", verbose=False, **cutting).input_ids
        if tokens.shape[1] > self._limit:
            raise InputError(
                f"The instruction {text[:40]!r}... has {tokens.shape[1]} tokens, and {self._name} "
                f"reads {self._limit}. Shorten it, or pass truncate=True."
            )
        if hasattr(self._model, "text_projection"):
            return self._model.text_projection(self._model.text_model(tokens).pooler_output)[0]
        return self._model(input_ids=tokens).last_hidden_state[0].mean(0)
