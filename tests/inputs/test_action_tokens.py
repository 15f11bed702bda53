import json

import numpy as np
import pytest

from pmvla_jax.inputs.action_tokens import ActionTokenizer, MalformedActionTokens, fit_files, read_files
from tests.support import SAMPLES, close, needs_samples


def smooth_chunks(seed, count):
    return np.clip(np.random.default_rng(seed).normal(0, 0.15, (count, 16, 7)).cumsum(axis=1), -1, 1)


@pytest.fixture(scope="module")
def fitted():
    return ActionTokenizer(fit_files(smooth_chunks(0, 200), 512))


@needs_samples
def test_the_stock_vocabulary_matches_the_reference():
    tokenizer, golden = (
        ActionTokenizer(read_files(SAMPLES / "fast")),
        json.loads((SAMPLES / "fast/golden.json").read_text()),
    )
    for case in golden["cases"]:
        actions = np.array(case["actions"])
        assert tokenizer.encode(actions) == case["token_ids"], case["name"]
        close(tokenizer.decode(case["token_ids"], *actions.shape), case["decoded"], 1e-6)
    for case in golden["undecodable"]:
        with pytest.raises(MalformedActionTokens, match=f"{case['coefficient_count']} coefficients"):
            tokenizer.decode(case["token_ids"], *case["shape"])


def test_a_fitted_vocabulary_shortens_and_covers_unseen_chunks(fitted):
    extremes = [np.ones((16, 7)), -np.ones((16, 7)), np.random.default_rng(2).choice([-1.0, 1], (16, 7))]
    for chunk in [*smooth_chunks(1, 30), *extremes]:
        decoded = fitted.decode(fitted.encode(chunk), 16, 7)
        assert np.sqrt(np.mean((decoded - chunk) ** 2)) <= 0.05  # Half a rounding step.
    assert np.mean([len(fitted.encode(chunk)) for chunk in smooth_chunks(1, 30)]) < 16 * 7 / 2


def test_malformed_tokens_are_an_error(fitted):
    tokens = fitted.encode(smooth_chunks(3, 1)[0])
    for bad in ([], tokens[:-1], [*tokens, tokens[0]], [*tokens[:-1], 512], [-1, *tokens]):
        with pytest.raises(MalformedActionTokens):
            fitted.decode(bad, 16, 7)
    half_a_character = next(token for token in range(256) if fitted._merges.decode([token]) == "\ufffd")
    with pytest.raises(MalformedActionTokens, match="in half"):
        fitted.decode([half_a_character], 1, 1)
