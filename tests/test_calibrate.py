"""Fitting the verdict, and the trials that it is fitted on."""

import shutil

import numpy as np
import pytest
from scenes import picture

from tiepoint.core.classifier import classifier
from tiepoint.core.weights import SHIPPED_WEIGHTS, VERDICT_FILE, Weights

pytest.importorskip("torch")
from tiepoint.training import calibrate
from tiepoint.training.pictures import Pictures
from tiepoint.training.trials import draw_trial

PICTURES = Pictures([picture(name)[:320, :400] for name in ("left", "astronaut", "hubble")])


def test_a_classifier_learns_true_probabilities_and_keeps_its_signs():
    rng = np.random.default_rng(0)
    inputs = rng.normal(5, 2, (6000, 3))
    chances = 1 / (1 + np.exp(np.maximum(5 - inputs[:, :2], 0).sum(1) - 2))  # two reasons for doubt
    labels = rng.random(6000) < chances
    fitted = calibrate.fit_classifier(inputs, labels, np.ones(6000), 6, 1e-4, rising=3)
    assert np.abs(fitted(inputs) - chances).mean() < 0.03
    for step in np.eye(3):
        assert (fitted(inputs + step) >= fitted(inputs) - 1e-9).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_trials_own_ties_miss_by_nothing(seed):
    trial = draw_trial(PICTURES, np.random.default_rng(seed))
    if len(trial.ties):
        assert trial.misses(trial.ties[:, :2], trial.ties[:, 2:]).max() < 1e-3
        assert trial.misses(trial.ties[:, :2], trial.ties[:, 2:] + 40).min() > 3
    else:
        assert np.isinf(trial.misses(np.zeros((1, 2)), np.zeros((1, 2)))).all()


def test_calibration_writes_a_verdict_that_its_folder_uses(tmp_path):
    shutil.copy(SHIPPED_WEIGHTS / "network.onnx", tmp_path)
    assert list(calibrate.calibrate(PICTURES, tmp_path, trials=9))[-1] == 9
    assert Weights(tmp_path).path(VERDICT_FILE).parent == tmp_path
    for name in ("match", "related", "right"):
        ours, shipped = (classifier(weights, name) for weights in (Weights(tmp_path), Weights()))
        assert ours.hidden.shape == shipped.hidden.shape
        assert np.isfinite(ours.output).all()
        assert not np.array_equal(ours.output, shipped.output)
