"""Prints the caption scores of docs/results.md from the finished run that is its argument."""

import json
import sys
from pathlib import Path

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.metrics.concept_names import NameFinder
from raycap.store.shards import parquet_columns


def main(run: Path) -> None:
    record, metrics = (json.loads((run / name).read_text()) for name in ("run.json", "metrics.json"))
    corpus, store = open_corpus(record["job"]["data"]), Path(record["job"].get("store") or run / "steps")
    gold, find = corpus.labels("test", "concepts"), NameFinder(corpus.names.values())
    print("| Step | ROUGE-1 | 95% interval | Less `captions` | Image gain | BERTScore | Names |")
    for step, scores in metrics["steps"].items():
        if "rouge1" not in (test := scores["test"]):
            continue
        shards = (store / record["steps"][step]["rows"]["test"]).glob("*.parquet")
        tables = [parquet_columns(shard.read_bytes()) for shard in shards]
        named = [
            bool(find(corpus.names[cui]) & find(captions[0]))
            for table in tables
            for key, captions in zip(table["ID"], table["values"], strict=True)
            for cui in gold[key]
        ]
        paired = (
            raycap.compare(run, step_a="captions", step_b=step)["metrics"]["rouge1"]
            if step != "captions"
            else None
        )
        cells = (
            f"`{step}`",
            f"{test['rouge1']:.3f}",
            "{:.3f} to {:.3f}".format(*metrics["intervals"][step]["test"]["rouge1"]),
            "{:+.3f} ({:+.3f} to {:+.3f})".format(paired["difference"], *paired["interval"])
            if paired
            else "",
            f"{metrics['controls'][step]['test']['image_gain']:.3f}",
            f"{test['bertscore_open']:.3f}" if "bertscore_open" in test else "",
            f"{sum(named) / len(named):.1%}",
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
