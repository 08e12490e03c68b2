"""The real Hub client, against a mock Hub."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from ragserve.errors import ModelError
from ragserve.models.source import ModelSource, chat_format
from ragserve.records import no_progress
from ragserve.weights import hub
from ragserve.weights.fetching import choose_gguf, open_checkpoint, split_tag
from tests.models import thinkers
from tests.tiny_gguf import plain_llama, write_gguf
from tests.weights.mock_hub import serving


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    model, many, one, embedder = plain_llama(root), root / "acme/many", root / "acme/one", root / "acme/embedder"
    for folder in (many / "F16", one, embedder / "1_Pooling", embedder / "2_Dense"):
        folder.mkdir(parents=True)
    for name in ("tiny-Q4_K_M", "tiny-Q4_K_S", "tiny.Q8_0"):
        write_gguf(many / f"{name}.gguf", model, metadata={"general.name": name})
    write_gguf(many / "F16/tiny-F16.gguf", model, split_max_tensors=20)
    write_gguf(many / "tiny-Q2_K.gguf", model, architecture="mamba")
    write_gguf(many / "mmproj-Q8_0.gguf", model, architecture="clip")
    shutil.copy(root / "config.json", many)
    shutil.copy(many / "tiny.Q8_0.gguf", one)
    modules = [{"path": path, "type": f"models.{path[2:] or 'Transformer'}"} for path in ("", "1_Pooling", "2_Dense")]
    (embedder / "modules.json").write_text(json.dumps(modules))
    for file in ("config.json", "model.safetensors", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        (embedder / file).write_text(file)
    shutil.copytree(embedder, root / "acme/bare", ignore=shutil.ignore_patterns("modules.json", "?_*"))
    return root


@pytest.fixture
def mock(repositories, tmp_path, monkeypatch):
    with serving(repositories) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.cached = lambda: sorted(p.name for p in tmp_path.glob("*/snapshots/**/*") if p.is_file())
        yield server


def opened(name):
    return ModelSource.of(open_checkpoint(name, no_progress), 256, None)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("acme/many:Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("hf.co/acme/many:q8_0", ["tiny.Q8_0.gguf"]),
        ("acme/many:F16", ["tiny-F16-00001-of-00002.gguf", "tiny-F16-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_downloads_that_model_alone_and_only_once(mock, name, files):
    source = opened(name)
    assert chat_format(source.checkpoint).end_tokens and source.stored.config.hidden_size == 32
    assert not mock.cached(), "the header is enough to plan with"
    tensors = source.load(no_progress).tensors
    assert mock.cached() == files == sorted({tensor.file.path.name for tensor in tensors.values()})
    mock.requests.clear()
    assert opened(name).load(no_progress).tensors == tensors and not mock.requests


def test_a_cached_file_of_a_like_name_does_not_stand_in_for_the_one_asked_for(mock, repositories):
    (both := repositories / "acme/both").mkdir()
    for name in ("tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf"):
        shutil.copy(repositories / "acme/many/tiny-Q4_K_M.gguf", both / name)
    opened("acme/both:UD-Q4_K_M").load(no_progress)
    assert open_checkpoint("acme/both:Q4_K_M", no_progress).files == ["tiny-Q4_K_M.gguf"]


def test_a_repository_with_one_model_needs_no_tag_even_offline(mock):
    tensors = opened("acme/one").load(no_progress).tensors
    mock.refused.add("")
    assert opened("acme/one").load(no_progress).tensors == tensors


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/many", "several models; choose one of F16, Q2_K, Q4_K_M, Q4_K_S, Q8_0, as in acme/many:Q4_K_M"),
        ("acme/many:Q4_K", "has no Q4_K; choose one of"),
        ("acme/many:Q2_K", "mamba model, which is not supported"),
        ("acme/embedder:Q4_0", "holds no GGUF file"),
        ("acme/none:Q4_0", "check the spelling"),
    ],
)
def test_a_wrong_name_is_refused_before_any_download(mock, name, message):
    opened("acme/many:Q8_0").load(no_progress)
    with pytest.raises(ModelError, match=message):
        opened(name)
    assert mock.cached() == ["tiny.Q8_0.gguf"]


@pytest.mark.parametrize(
    ("tag", "files", "chosen"),
    [
        ("Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf", "Qwen3-8B-Q4_K_M.gguf"], 0),
        ("Q6_K", ["m-UD-Q6_K.gguf", "m-Q6_K_L.gguf", "m-Q6_K.gguf"], 2),
        ("f16", ["m-BF16.gguf", "mmproj-F16.gguf", "m-f16.gguf"], 2),
        ("Q4_0", ["m-IQ4_NL.gguf", "m_q4_0.gguf"], 1),
        ("b-Q4_0.gguf", ["a-Q4_0.gguf", "b-Q4_0.gguf"], 1),
    ],
)
def test_a_tag_names_a_whole_quantisation(tag, files, chosen):
    assert choose_gguf("acme/model", files, tag) == files[chosen]


GPT_OSS = ["eagle3-gpt-oss-20b-BF16.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "gpt-oss-20b-MXFP4.gguf"]
WITH_HEADS = [
    f"{aid}Qwen3.6-27B-{form}.gguf"
    for aid in ("dflash-", "dspark-", "mmproj-", "mtp-", "")
    for form in ("Q8_0", "Q4_K_M")
]
UNSLOTH = [
    "MTP/gemma-4-12b-it-Q8_0-MTP.gguf",
    "gemma-4-12b-it-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "mtp-gemma-4-12b-it.gguf",
]
WITH_MATRICES = ["Nemo-imatrix.gguf", "Nemo-Q4_K_M-imatrix.gguf", "Nemo-IQ3_S_imat.gguf", "Nemo-f16.imatrix.gguf"]


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        (GPT_OSS, "", "gpt-oss-20b-MXFP4.gguf"),
        (WITH_HEADS, "Q4_K_M", "Qwen3.6-27B-Q4_K_M.gguf"),
        (UNSLOTH, "", "gemma-4-12b-it-Q8_0.gguf"),
        (["m-Q8_0-MTP.gguf", "m-Q8_0.gguf"], "Q8_0", "m-Q8_0.gguf"),
        (["m-MTP-Q8_0.gguf", "m-MTP-Q4_0.gguf"], "Q8_0", "m-MTP-Q8_0.gguf"),
        (WITH_MATRICES, "Q4_K_M", "Nemo-Q4_K_M-imatrix.gguf"),
        (WITH_MATRICES, "IQ3_S", "Nemo-IQ3_S_imat.gguf"),
    ],
)
def test_draft_heads_and_importance_matrices_are_no_models(files, tag, chosen):
    assert choose_gguf("acme/model", files, tag) == chosen


@pytest.mark.parametrize(("files", "tag"), [(GPT_OSS, "Q8_0"), (WITH_MATRICES, "F16")])
def test_a_quantisation_that_only_an_aid_has_is_refused(files, tag):
    with pytest.raises(ModelError, match=f"has no {tag}; choose one of"):
        choose_gguf("acme/model", files, tag)


@pytest.mark.parametrize("place", [r"C:\models", "d:/models", "acme/model"])
def test_a_drives_colon_begins_no_tag(place):
    assert (split_tag(f"{place}:Q4_K_M"), split_tag(place)) == ((place, "Q4_K_M"), (place, ""))


def test_a_refusal_speaks_of_gated_models_and_tokens(mock):
    mock.refused.add("tiny.Q8_0.gguf")
    for fetch in (lambda: opened("acme/one"), lambda: hub.download("acme/one", {"tiny.Q8_0.gguf": 1})):
        with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
            fetch()


@pytest.mark.parametrize("held", [[], ["modules.json"], ["modules.json", "1_Pooling/config.json"]])
def test_an_embedder_that_is_cached_in_part_is_completed(mock, held):
    for file in ["config.json", "model.safetensors", *held]:
        huggingface_hub.hf_hub_download("acme/embedder", file)
    folder = hub.fetch_helper("acme/embedder", modular=True)
    assert len(mock.cached()) == 5
    mock.requests.clear()
    assert hub.fetch_helper("acme/embedder", modular=True) == folder and not mock.requests


def test_an_embedder_without_modules_is_asked_about_once(mock):
    folder = hub.fetch_helper("acme/bare", modular=True)
    mock.requests.clear()
    assert hub.fetch_helper("acme/bare", modular=True) == folder and not mock.requests


def test_a_file_that_is_counted_by_two_bars_is_reported_once(mock, monkeypatch, tmp_path):
    def like_xet(name, file, tqdm_class):
        bars = tqdm_class(total=100), tqdm_class(total=100)
        for bar in bars * 2:
            bar.update(50)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", like_xet)
    seen = []
    hub.download("acme/one", {"a": 100, "b": 100}, lambda task, done, total: seen.append(done))
    assert seen == [0, 0, 50, 50, 100, 100, 100, 100, 150, 150, 200, 200, 200]


@pytest.mark.parametrize("name", ["acme/plain", "hf.co/acme/plain"])
def test_a_model_that_was_cached_without_its_tokenizer_is_completed(mock, repositories, name):
    shutil.copytree(
        repositories, repositories / "acme/plain", ignore=shutil.ignore_patterns("acme"), dirs_exist_ok=True
    )
    thinkers.chat_for("").backend.save(str(repositories / "acme/plain/tokenizer.json"))
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("acme/plain", file)
    opened(name)
    assert "tokenizer.json" in mock.cached()
