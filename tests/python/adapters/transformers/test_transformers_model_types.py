"""Every causal language model and text encoder matches eager attention, or says why it cannot."""

import contextlib
import warnings

import pytest
from model_types import CLASS_NAMES, small_model
from models import adapter, kernel_calls, random_tokens, relative_error, torch, transformers

SEQ, LENGTHS = 40, [17, 23]
ONES = torch.ones(2, SEQ, dtype=torch.long)
ROUNDING = 2e-5  # of float32, through a whole model
SAMPLE = ["bert", "bloom", "deepseek_v32", "git", "llama4_text", "modernbert", "qwen3_next"]

NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "it runs only on the keys and values of another model",
    "gemma4_unified_assistant": "it runs only on the keys and values of another model",
}
WITHOUT_ATTENTION = {"falcon_mamba", "fnet", "mamba", "mamba2", "xlstm"}
# The message of each refusal that some version of transformers leads to.
REFUSED = {"deepseek_v4": "the model's mask has shape", "minimax_m3_vl_text": "'block_indices'"}
# Beginnings of the types that, in some version, make no mask or their own across documents.
IGNORE_PACKING = (
    *("axk2", "blt", "deepseek_v32", "deepseek_v4", "dots3", "glm_moe_dsa", "hy_v4", "kolibri"),
    *("layoutlm", "moshi", "qwen4"),
)
# They hand `position_ids` to both their encoder and their decoder.
PACK_BOTH_HALVES = {"bart", "mbart"}
# Given no mask it may make none. Eager attention, unlike all others, then sees the future.
NEEDS_A_MASK = {"moshi"}
# It pools the outputs at padded positions, where eager attention averages all values.
READS_LEFT_PADDING = {"blt"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Importing some models would look for kernels to download."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with torch.no_grad():
        yield


def output(model, tokens=None, **inputs):
    return model(input_ids=random_tokens(2, SEQ) if tokens is None else tokens, **inputs)[0]


def positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths]).expand(2, -1)


def assert_matches(model, eager, model_type):
    expected = output(eager, attention_mask=ONES if model_type in NEEDS_A_MASK else None)
    assert relative_error(output(model), expected) < ROUNDING
    kept = torch.arange(SEQ) < torch.tensor([[29], [31]])
    kept[1] = kept[1] if model_type in READS_LEFT_PADDING else kept[1].flip(0)
    result, expected = (output(x, attention_mask=kept.long()) for x in (model, eager))
    rows = kept if result.shape[1] == SEQ else ...
    assert relative_error(result[rows], expected[rows]) < ROUNDING


def assert_kernels_decide(model):
    """Not only are the kernels called: the output depends on what they return."""
    with kernel_calls(allows_full_masks=True):
        result = output(model)
    attention = adapter.attention
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter, "attention", lambda q, k, v, **rest: attention(q, -k, v, **rest))
        assert relative_error(output(model), result) > 10 * ROUNDING


@contextlib.contextmanager
def documents_masked():
    """Gives eager attention a block-diagonal mask."""
    build = transformers.masking_utils.sdpa_mask
    built, is_second = [], torch.arange(SEQ) >= LENGTHS[0]

    def build_apart(**arguments):
        mask = build(**arguments | {"allow_is_bidirectional_skip": False})
        built.append(mask)
        return mask & (is_second[:, None] == is_second) if mask.shape[2:] == (SEQ, SEQ) else mask

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.masking_utils, "sdpa_mask", build_apart)
        yield
    assert built


def assert_packs(model, eager, **inputs):
    """Each document is as if alone, unless layers other than attention mix or number the tokens."""
    inputs["position_ids"] = positions(*LENGTHS)
    result = output(model, **inputs)
    parts = random_tokens(2, SEQ).split(LENGTHS, dim=1)
    alone = [output(eager, part, position_ids=positions(part.shape[1])) for part in parts]
    with documents_masked():
        references = [torch.cat(alone, dim=1), output(eager, **inputs)]
    assert min(relative_error(result, reference) for reference in references) < ROUNDING


def is_refused(message, check, *arguments, **options):
    try:
        check(*arguments, **options)
    except ValueError as error:
        if message is None or message not in str(error):
            raise
        return True
    return False


def outcome_of(model_type):
    eager = small_model(model_type, "eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = small_model(model_type, "tileattn")
    is_told = any("keeps its own attention" in str(warning.message) for warning in caught)

    with kernel_calls(allows_full_masks=True, allows_none=True) as calls:
        if is_refused(REFUSED.get(model_type), assert_matches, model, eager, model_type):
            return "refused"
    if not calls:
        assert is_told != (model_type in WITHOUT_ATTENTION)
        return "keeps its own attention" if is_told else "has no attention"

    assert_kernels_decide(model)
    message = "without regard to packing" if model_type.startswith(IGNORE_PACKING) else None
    message = "cannot pair their documents" if model_type in PACK_BOTH_HALVES else message
    ways = [{"attention_mask": ONES}, {"use_cache": False}]
    refusals = [is_refused(message, assert_packs, model, eager, **inputs) for inputs in ways]
    return "matches, but refuses packing" if any(refusals) else "matches"


@pytest.mark.model_types
@pytest.mark.parametrize("model_type", sorted(CLASS_NAMES))
def test_every_model_type(model_type, record_property):
    if model_type in NOT_BUILT:
        pytest.skip(NOT_BUILT[model_type])
    record_property("outcome", outcome_of(model_type))


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_model_types(model_type):
    expected = "keeps its own attention" if model_type in ("bloom", "git") else "matches"
    assert outcome_of(model_type).startswith(expected)
