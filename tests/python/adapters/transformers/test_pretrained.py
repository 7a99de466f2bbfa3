"""Published models give the logits of eager attention, and the same greedy tokens, in float32."""

import pytest
from models import kernel_calls, relative_error, torch, transformers

pytestmark = pytest.mark.pretrained

ROUNDING = 1e-4  # of float32, through a dozen layers
TEXTS = ["translate English to German: The ferry leaves the harbour at dawn.", "It rained, and"]


def both(auto, name):
    return [
        auto.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32).eval()
        for implementation in ("eager", "tileattn")
    ]


def tokenised(name, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


@torch.no_grad()
def assert_same_logits(models, inputs, kept=...):
    with kernel_calls():
        logits = models[1](**inputs).logits
    assert relative_error(logits[kept], models[0](**inputs).logits[kept]) < ROUNDING


def same_tokens(models, inputs, **options):
    options |= {"max_new_tokens": 12, "do_sample": False, "num_beams": 1}
    with kernel_calls():
        tokens = models[1].generate(**inputs, **options)
    assert torch.equal(tokens, models[0].generate(**inputs, **options))
    return tokens


def test_gpt2():
    name = "openai-community/gpt2"
    models, inputs = both(transformers.AutoModelForCausalLM, name), tokenised(name, "left")
    assert_same_logits(models, inputs, inputs["attention_mask"].bool())
    for cache in ("dynamic", "static"):
        same_tokens(models, inputs, cache_implementation=cache)


def test_bert():
    name = "google-bert/bert-base-uncased"
    assert_same_logits(both(transformers.AutoModelForMaskedLM, name), tokenised(name))


def test_t5():
    name = "google-t5/t5-small"
    models, inputs = both(transformers.AutoModelForSeq2SeqLM, name), tokenised(name)
    same_tokens(models, inputs, cache_implementation="static")
    assert_same_logits(models, {**inputs, "decoder_input_ids": same_tokens(models, inputs)})


def test_vit():
    models = both(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    pixels = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_same_logits(models, {"pixel_values": 2 * pixels - 1})


def test_whisper():
    name = "openai/whisper-tiny"
    models = both(transformers.AutoModelForSpeechSeq2Seq, name)
    seconds = torch.arange(32_000) / 16_000
    chirp = torch.sin(2_000 * seconds.square()).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extract(chirp, sampling_rate=16_000, return_tensors="pt")
    tokens = same_tokens(models, inputs, language="en")
    assert_same_logits(models, {**inputs, "decoder_input_ids": tokens})
