import io
import json
import shutil

import pytest

import deadreckon as dr

PILE = "support.own_games:Pile"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("players")
    common = {"env": PILE, "smoke": True, "video": False, "keep": 100}
    with pytest.MonkeyPatch.context() as patch:  # It records what has been trained with.
        patch.setenv("DEADRECKON_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        dr.train_agent("alphazero", folder=home / "zero", search={"simulations": 400}, **common)
        dr.train_agent("gumbel-muzero", folder=home / "muzero", **common)
        dr.train_agent("dqn", folder=home / "dqn", **common)
    return home


@pytest.fixture
def play(cli, trained, monkeypatch):
    def typing(*lines, agent="zero", flags=()):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        ended = cli("play", trained / agent, *flags)
        assert ended.status == 0, ended.err
        return ended.out

    return typing


@pytest.mark.slow
def test_runs_checkpoints_and_bots_are_rated_and_the_seed_repeats_it(cli, trained):
    zero = str(trained / "zero")
    step = min(int(each.name) for each in (trained / "zero/checkpoints").glob("[0-9]*"))
    players = zero, f"{zero}@{step}:1", trained / "muzero", trained / "dqn", "mcts:5", "random"
    command = "arena", *players, "--games", 20, "--opening", 0, "--json"
    result = json.loads(cli(*command).out)
    assert result == json.loads(cli(*command).out)
    assert [m["wins"] + m["draws"] + m["losses"] for m in result["matches"]] == [20] * 15
    rows = {row["player"]: row for row in result["ratings"]}
    assert result["ratings"][0]["player"] == zero
    assert rows[zero]["interval"][0] > rows["random"]["interval"][1]


def test_perfect_players_share_the_points_as_each_has_both_sides_of_every_opening(cli, trained):
    ended = cli("arena", trained / "zero", f"{trained / 'zero'}:500", "--games", 12)
    assert "6 won, 0 drawn, 6 lost" in ended.out


def test_repeated_openings_are_warned_of(cli):
    words = "arena", "random", "mcts:2", "--env", "OpenSpiel/tic_tac_toe", "--games", 8
    assert "repeat 1 opening." in cli(*words, "--opening", 0).err
    assert "repeat" not in cli(*words).err


def test_the_last_policy_is_named_as_it_is_for_eval(cli, trained):
    ended = cli("arena", f"{trained / 'dqn'}@last", "random", "--games", 2)
    assert ended.status == 0, ended.err


def test_a_folder_whose_name_ends_like_a_step_is_still_found(cli, trained):
    shutil.copytree(trained / "dqn/policy", "seed@3:1")
    assert cli("arena", "seed@3:1", "random", "--games", 2, "--trust").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("random", "at least two players"),
        ("random mcts", "name their game with --env"),
        ("random mcts --env CartPole-v1", "not a game for two"),
        ("random mcts --env OpenSpiel/hex --games 3", "must be even"),
        ("random {}/zero --env OpenSpiel/hex", "trained on another game"),
        ("random {}/nothing", "nothing does not exist, and is no bot"),
    ],
)
def test_an_arena_that_cannot_be_held_says_why(cli, trained, words, message):
    ended = cli("arena", *(word.format(trained) for word in words.split()))
    assert (ended.status, message in ended.err) == (2, True), ended.err


def test_a_person_who_plays_perfectly_wins_and_one_who_errs_loses(play):
    said = play("1", "1", "1")
    assert ("The agent plays 1." in said, "You lose." in said) == (True, True)
    lines = ["2"]
    for _ in range(2):
        lines.append(str(4 - int(play(*lines).rpartition("The agent plays ")[2][0])))
    assert "You win." in play(*lines)


def test_a_mistyped_move_asks_again_and_a_move_can_be_taken_back(play):
    said = play("0", "four", "", "undo", " 1 ", "undo", "quit", "1")
    assert said.count("is not a legal move") == 3
    assert "You have not moved yet." in said
    assert [line for line in said.splitlines() if line.endswith("stones")] == [
        "10 stones",
        "8 stones",
        "10 stones",
    ]


@pytest.mark.parametrize("agent", ["zero", "muzero"])
def test_a_hint_shows_the_visits_of_the_strength_that_was_set(play, agent):
    said = play("strength 0", "strength many", "strength 6", "hint", agent=agent)
    assert said.count("now searches") == 1
    words = said.rpartition("for the player to move")[2].split()
    assert sum(int(words[i - 1]) for i, word in enumerate(words) if word == "visits") == 6


def test_an_agent_without_a_search_can_begin_and_show_its_values(play):
    said = play("strength 5", agent="dqn", flags=("--second", "--show"))
    assert said.index("Value") < said.index("The agent plays") < said.index("stones")
    assert "now searches" not in said
