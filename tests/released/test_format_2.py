"""An index that release f3a9024's own `ingest` wrote, from three small files that are no longer there, opens whole."""

import zipfile
from pathlib import Path

from ragserve import RagPipeline
from ragserve.compression import kept_text


def test_it_keeps_its_embedder_and_gives_whole_tables_and_lists(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("f3a9024.zip")) as archive:
        archive.extractall(tmp_path)
    with RagPipeline(index=tmp_path / "index", generator_url="http://127.0.0.1/unused") as rag:
        info = rag.info()
        assert (info.format, info.documents, info.problems) == (3, 3, ())
        assert info.embedder == "sentence-transformers/all-MiniLM-L6-v2"
        assert "16 weeks" in rag.context("How long is parental leave?")[0].text
        rows = rag.context("What is the total rent of the plots?")
        assert len(rows) > 1 and rows[0].label == "plots.csv (90 rows)"
        steps = "\n".join(map(kept_text, rag.context("How do I raise the hoist?")))
        assert all(f"Turn wheel {number} once" in steps for number in range(1, 60))
