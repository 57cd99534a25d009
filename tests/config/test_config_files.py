from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.agents.muzero.recipes import MUZERO
from deadreckon.config.files import read_settings

TYPED = {
    "a.yaml": "# Mine\nlr: 3e-4\nsteps: 1e6\nsearch:\n  simulations: 7\n",
    "a.toml": "lr = 3e-4\nsteps = 1_000_000\n[search]\nsimulations = 7\n",
    "A.JSON": '{"lr": 3e-4,\n "steps": 1e6, "search.simulations": 7}',
}
LAUGHS = "a: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
)


def configure(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return MUZERO.configure(read_settings(name, "muzero"))


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(name, encoding, newline):
    config = configure(name, TYPED[name].replace("\n", newline).encode(encoding))
    assert (config.lr, config.steps, config.search.simulations) == (3e-4, 1_000_000, 7)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "lrr: 1", "Did you mean 'lr'"),
        ("a.yaml", "lr: 1\nlr: 2", "'lr' is set twice"),
        ("a.json", '{"lr": 1, "lr": 2}', "'lr' is set twice"),
        ("a.yaml", "search:\n\trule: puct", "a.yaml, line 2: found character"),
        ("a.yaml", "agent: dqn", "another agent"),
        ("a.yaml", "lr: !!python/object/apply:os.getcwd []", "Cannot parse"),
        ("a.yaml", "video: !!bool perhaps", "does not fit its tag"),
        ("a.yaml", "search: {rule: [puct]}", "Unknown search.rule"),
        ("a.yaml", "lr: &loop [*loop]", "aliases unfold"),
        pytest.param("a.yaml", LAUGHS, "aliases unfold", id="laughs"),
        pytest.param("a.yaml", "#" * 100_001, "the limit for it is 100,000", id="long"),
        pytest.param("a.yaml", "lr: " + "[" * 30 + "]" * 30, "more than 20 levels", id="deep"),
        pytest.param("a.json", "[" * 50_000, "more than 20 levels", id="deeper"),
        pytest.param("a.toml", "lr = " + "[" * 50_000, "more than 20 levels", id="deepest"),
        pytest.param("a.toml", "a." * 5_000 + "a = 1", "more than 20 levels", id="dotted"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(name, text, message):
    with pytest.raises(dr.InputError, match=message):
        configure(name, text)


@given(
    st.sampled_from([*TYPED]),
    st.integers(0, 60),
    st.text("[]{}:=,.\"'&*!?-#\n \t\0e9a", max_size=6),
)
def test_any_edit_is_read_or_refused(tmp_path_factory, name, place, typed):
    text = TYPED[name][:place] + typed + TYPED[name][place + 1 :]
    try:
        assert configure(tmp_path_factory.getbasetemp() / name, text).lr is not None
    except dr.InputError as error:
        assert len(str(error)) < 1_000  # noqa: PT017
