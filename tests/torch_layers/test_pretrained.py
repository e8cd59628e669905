"""Pretrained classifiers on photographs. The weights come from the Hugging Face Hub."""

import pytest
import timm
import torch
from PIL import Image
from skimage import data
from torch.testing import assert_close

import convdispatch.torch as cdt

#: ImageNet's tabby, tiger and Egyptian cats, and its espresso.
CAT_CLASSES, ESPRESSO_CLASS = (281, 282, 285), 967


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_converted_and_frozen_models_give_the_same_top_5(name, executed):
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = data.chelsea(), data.coffee(), data.astronaut(), data.rocket()
    x = torch.stack([transform(Image.fromarray(photograph)) for photograph in photographs])
    with torch.no_grad():
        expected = model(x)
        assert expected[0].argmax() in CAT_CLASSES and expected[1].argmax() == ESPRESSO_CLASS
        for candidate in (cdt.freeze(model, (x[:1],)), cdt.convert(model)):
            executed.clear()
            logits = candidate(x)
            assert torch.equal(logits.topk(5).indices, expected.topk(5).indices)
            assert_close(logits, expected, rtol=0, atol=1e-3)
            assert len(executed) >= 10
