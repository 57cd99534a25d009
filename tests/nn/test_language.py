import sys
from pathlib import Path

import pytest
import torch

import deadreckon as dr

TASKS = ["open the door", "push the red block to the door", "open the red door"]


def tiny_model(kind, seed=0):
    """A real architecture with random weights and a tokenizer of ten words, in a local folder."""
    import tokenizers
    import transformers

    words = ["<s>", "<pad>", "<unk>", *sorted(set(" ".join(TASKS).split())), "</s>"]
    end = len(words) - 1
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", end)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=12)
    tokenizer.save_pretrained(kind)
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**size, "vocab_size": len(words), "bos_token_id": 0, "eos_token_id": end}
    torch.manual_seed(seed)
    if kind == "tiny-clip":
        vision = {**size, "image_size": 8, "patch_size": 4}
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=6)
        model = transformers.CLIPModel(config)
    elif kind == "tiny-gpt2":
        model = transformers.GPT2Model(transformers.GPT2Config(**text))
    else:  # Saved without a pooler, as the real one is.
        model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**text))
    model.save_pretrained(kind)
    return model.eval(), tokenizer


def assert_stable(encoder, width):
    together = dr.embed_tasks(TASKS, encoder, cache=False)
    assert together.shape == (3, width)
    assert len(together.unique(dim=0)) == 3
    assert torch.equal(dr.embed_tasks(TASKS[:1], encoder, cache=False), together[:1])


@pytest.mark.parametrize(("kind", "width"), [("roberta", 8), ("gpt2", 8), ("clip", 6)])
def test_a_vector_is_the_same_on_every_load_and_in_any_batch(kind, width):
    tiny_model(f"tiny-{kind}")
    assert_stable(f"tiny-{kind}", width)


@pytest.mark.download
@pytest.mark.parametrize("encoder", ["bert", "gpt2", "roberta"])
def test_so_is_that_of_each_published_model(encoder):
    assert_stable(encoder, 768)


def test_clip_gives_its_own_text_embedding():
    model, tokenizer = tiny_model("tiny-clip")
    tokens = tokenizer(TASKS[0], return_tensors="pt").input_ids
    own = model(input_ids=tokens, pixel_values=torch.zeros(1, 3, 8, 8)).text_embeds
    ours = dr.embed_tasks(TASKS[:1], Path("tiny-clip"))
    torch.testing.assert_close(ours / ours.norm(), own)


def test_overlong_text_is_cut_only_when_asked():
    tiny_model("tiny-gpt2")
    with pytest.raises(dr.InputError, match="22 tokens"):
        dr.embed_tasks(["door " * 20], "tiny-gpt2")
    cut = dr.embed_tasks(["door " * 20, "door " * 10], "tiny-gpt2", truncate=True)
    assert torch.equal(cut[0], cut[1])


def test_cached_vectors_need_no_model_but_a_changed_model_is_noticed(monkeypatch):
    tiny_model("tiny-gpt2")
    first = dr.embed_tasks(TASKS, "tiny-gpt2")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert torch.equal(dr.embed_tasks(TASKS, "tiny-gpt2"), first)
        centred = dr.embed_tasks(TASKS, "tiny-gpt2", centre=True)
    torch.testing.assert_close(centred, first - first.mean(0))
    tiny_model("tiny-gpt2", seed=1)
    assert not torch.equal(dr.embed_tasks(TASKS, "tiny-gpt2"), first)


def test_one_hot_is_orthogonal_also_to_an_earlier_set():
    first = dr.embed_tasks(TASKS, "one-hot", width=5)
    both = torch.cat([first, dr.embed_tasks(["a", "b"], "one-hot", offset=3)])
    assert torch.equal(both @ both.T, torch.eye(5))


@pytest.mark.parametrize("instructions", ["open the door", [], ["a", " "], [3]])
def test_anything_but_a_list_of_texts_is_refused(instructions):
    with pytest.raises(dr.InputError, match="list of instructions"):
        dr.embed_tasks(instructions, "one-hot")
