"""`raycap caption`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, DryRun, Images, Json, Set, Store
from raycap.cli.shared.run_tables import run_and_show


def caption(
    images: Images,
    model: Annotated[
        str | None,
        typer.Option(help="A vision-language model's hub name or folder. By default, Qwen3-VL-2B."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The instruction for the model.")] = None,
    out: Annotated[str, typer.Option(help="The run folder.")] = "runs/caption",
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to write. By default, 80.")] = None,
    min_tokens: Annotated[int | None, typer.Option(help="The fewest tokens to write.")] = None,
    beams: Annotated[int | None, typer.Option(help="Beams to search with. By default 1: greedy.")] = None,
    candidates: Annotated[int | None, typer.Option(help="Captions to keep for each image.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, tokens repeat less.")] = None,
    no_repeat_ngram: Annotated[int | None, typer.Option(help="Never repeat this many tokens.")] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Draw tokens at random.")] = False,
    temperature: Annotated[float | None, typer.Option(help="With --sample: lower is safer.")] = None,
    top_k: Annotated[int | None, typer.Option(help="With --sample: draw from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="With --sample: draw from this probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="With --sample: the seed.")] = None,
    store: Store = None,
    assignments: Set = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Caption images with a published model. It needs no labels and no job file."""
    run_and_show(
        raycap.caption,
        images,
        assignments,
        as_json,
        model=model,
        prompt=prompt,
        out=out,
        store=store,
        address=address,
        dry_run=dry_run,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        beams=beams,
        candidates=candidates,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram=no_repeat_ngram,
        sample=sample or None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
