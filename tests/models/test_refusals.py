import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from ragserve.device.cpu import CpuDevice
from ragserve.errors import ModelError
from ragserve.models.families import FAMILIES
from ragserve.models.source import ModelSource
from ragserve.records import no_progress
from ragserve.weights import hub
from ragserve.weights.fetching import open_checkpoint
from tests import tiny


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A Hub repository that is a folder. `fetched` lists what has been downloaded from it."""
    remote, local = tmp_path / "remote", tmp_path / "local"
    tiny.write_model(remote, "llama", shard_size="60KB")
    local.mkdir()

    def download(name, files, progress):
        for file in files:
            shutil.copy(remote / file, local / file)
        return local

    monkeypatch.setattr(hub, "find_local", lambda name: None)
    monkeypatch.setattr(hub, "list_files", lambda name: {path.name: path.stat().st_size for path in remote.iterdir()})
    monkeypatch.setattr(hub, "download", download)
    return remote, local


def test_every_family_has_a_parity_test():
    assert FAMILIES.keys() == {kind.removesuffix("_text") for kind, _ in tiny.MODELS.values()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba model, which is not supported"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4 model, which is not"),
        ({"model_type": "gpt_oss", "swiglu_limit": 3.0}, "swiglu_limit"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "mine model"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantised \(awq\)"),
        (
            {"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention", "full_attention"]},
            "linear_attention",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name_before_its_weights_are_downloaded(repository, change, named):
    remote, local = repository
    (remote / "config.json").write_text(json.dumps(json.loads((remote / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=named):
        ModelSource.of(open_checkpoint("acme/model", no_progress), 256, None)
    assert not list(local.glob("*.safetensors"))


def test_pickles_are_refused_before_anything_is_downloaded(repository):
    remote, local = repository
    for path in remote.glob("*.safetensors*"):
        path.unlink()
    (remote / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match="pickles"):
        ModelSource.of(open_checkpoint("acme/model", no_progress), 256, None)
    assert not list(local.iterdir())


def test_only_the_indexed_shards_are_fetched(repository):
    remote, local = repository
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (remote / extra).touch()
    ModelSource.of(open_checkpoint("acme/model", no_progress), 256, None).load(no_progress)
    assert {p.name for p in remote.iterdir()} - {p.name for p in local.iterdir()} == {
        "consolidated.safetensors",
        "pytorch_model.bin",
        "modeling.py",
    }


@pytest.mark.parametrize("damage", ["missing tensor", "cut short"])
def test_a_damaged_checkpoint_is_an_error(tmp_path, damage):
    tiny.write_model(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-10])
    else:
        save_file({name: t.clone() for name, t in load_file(path).items() if name != "lm_head.weight"}, path)
    with pytest.raises(ModelError, match=r"lm_head|cut short"), tiny.rig(tmp_path, CpuDevice()):
        pass


def test_a_gated_model_names_the_token_and_the_licence_page():
    from huggingface_hub.errors import GatedRepoError

    with pytest.raises(ModelError, match=r"huggingface\.co/acme/model.*HF_TOKEN"), hub.explained("acme/model"):
        raise GatedRepoError.__new__(GatedRepoError)


def test_a_model_too_large_for_the_disk_is_refused_before_downloading():
    with pytest.raises(ModelError, match="HF_HOME"):
        hub.download("acme/model", {"model.safetensors": 2**60})
