"""Fields that are stored among the observations, and that no robot could observe."""

# A policy that is given one of these learns to read the answer from it.
_LABELS = frozenset(
    {
        *("action", "actions", "datagen_info"),  # Isaac Lab's datagen_info holds the action.
        *("reward", "rewards", "discount", "return", "returns"),
        *("is_first", "is_last", "is_terminal", "done", "dones", "terminal", "terminals"),
        *("terminated", "truncated", "timeouts", "legal"),
        *("success", "is_success", "is_episode_successful"),
        *("intervention", "interventions", "is_intervention", "intv_labels"),
        *("stage", "subtask_terms", "subtask_index", "timestamp", "timestamps"),
    }
)


def is_label(name: str) -> bool:
    """Whether a field's name, or a group that it lies in, marks it as no observation."""
    return not _LABELS.isdisjoint(name.lower().split("."))
