"""The final order: a small network over the retrieval features and the model's task scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Bools, Floats
from ccformer.features.history import HistoryRule
from ccformer.retrieval.arrays import has_artifacts, load_array, save_array
from ccformer.retrieval.query import build_prior_weights

_PRIOR_FIRST_TASK_WEIGHT = 0.2
_MIN_PROBABILITY = 1e-6
_MAX_LOGIT = 80


class Combiner(NamedTuple):
    """A linear term plus one ReLU layer. It predicts the user's next engagements."""

    linear_weights: Floats
    hidden_weights: Floats
    """[inputs, hidden units]"""
    hidden_biases: Floats
    output_weights: Floats
    output_bias: Floats

    @classmethod
    def create_prior(cls, task_count: int) -> Self:
        task_weights = _PRIOR_FIRST_TASK_WEIGHT * np.eye(task_count, dtype=np.float32)[0]
        weights = np.concatenate([build_prior_weights(), task_weights])
        no_units = np.zeros((len(weights), 0), np.float32)
        return cls(weights, no_units, no_units[0], no_units[0], np.zeros(1, np.float32))

    @classmethod
    def average(cls, combiners: Sequence[Self]) -> Self:
        """Return one network whose logits are the mean of theirs."""
        linear, hidden, hidden_biases, output, bias = zip(*combiners, strict=True)
        return cls(
            np.mean(linear, 0),
            np.hstack(hidden),
            np.hstack(hidden_biases),
            np.hstack(output) / len(combiners),
            np.mean(bias, 0),
        )

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return None for a version without retrieval artifacts."""
        if not has_artifacts(directory):
            return None
        return cls._make(load_array(directory, f"combiner_{name}") for name in cls._fields)

    def save(self, directory: Path) -> None:
        for name, array in self._asdict().items():
            save_array(directory, f"combiner_{name}", array)

    def compute_logits(self, inputs: Floats) -> Floats:
        hidden = np.maximum(inputs @ self.hidden_weights + self.hidden_biases, 0)
        logits: Floats = inputs @ self.linear_weights + hidden @ self.output_weights
        return logits + self.output_bias

    def compute_scores(self, features: Floats, task_scores: Floats) -> Floats:
        """Return a score in (0, 1) for each candidate."""
        logits = self.compute_logits(build_combiner_inputs(features, task_scores))
        scores: Floats = 1 / (1 + np.exp(np.minimum(-logits, _MAX_LOGIT)))
        return scores


def build_combiner_inputs(features: Floats, task_scores: Floats) -> Floats:
    probabilities = task_scores.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    task_logits = np.log(probabilities / (1 - probabilities))
    return np.concatenate([features, task_logits], axis=-1, dtype=np.float32)


def list_engagement_tasks(rule: HistoryRule, tasks: Sequence[str]) -> Sequence[str]:
    """An impression log's first task, or all the tasks of an action log."""
    return tasks[:1] if rule.sees_ignored else tasks


def mark_engagement_actions(rule: HistoryRule, tasks: Sequence[str]) -> Bools:
    """Mark the columns of `History.actions` that make an event an engagement."""
    return np.isin(rule.actions, list_engagement_tasks(rule, tasks))
