"""Results as a W&B Report. Text goes in plain blocks, never Markdown ones, so it appears as typed."""

from collections.abc import Iterator, Sequence
from typing import Any

from ivope.errors import InputError
from ivope.report import connection, tracking
from ivope.report.contents import Chart, Contents, Remarks

_GRID_WIDTH = 24


def publish(results: Sequence[tuple[dict[str, Any], Contents]], project: str, title: str | None = None) -> str:
    """Logs a run for each document, and saves a report of their figures and tables. Returns its address."""
    import wandb
    import wandb_workspaces.reports.v2 as wr

    if connection.is_local():
        raise _refusal(f"W&B is in {connection.settings().mode} mode (unset WANDB_MODE, or run `wandb online`)")
    runs = connection.Runs(project)
    blocks: list[Any] = [wr.TableOfContents()]
    for document, contents in results:
        if runs.trouble:
            break
        blocks += _blocks(contents, tracking.log_whole(document, contents, runs).id)
    if runs.trouble:
        raise _refusal(runs.trouble)
    title = title or (results[0][1].title if len(results) == 1 else "Results")
    try:
        entity = connection.settings().entity or wandb.Api().default_entity or ""
        return wr.Report(project=project, entity=entity, title=title[:128], width="fixed", blocks=blocks).save().url
    except Exception as error:  # the client's errors share no base class
        raise _refusal(f"the server did not save it ({error})") from error


def _refusal(reason: str) -> InputError:
    return InputError(f"cannot build a W&B Report: {reason}; --html FILE needs no server")


def _blocks(contents: Contents, run_id: str) -> Iterator[Any]:
    import wandb_workspaces.reports.v2 as wr

    def grid(panel: Any) -> Any:
        runset = wr.Runset(name=contents.title, filters=f"Metric('ID') == '{run_id}'")
        return wr.PanelGrid(runsets=[runset], panels=[panel], hide_run_sets=True)

    yield wr.H1(contents.title + f": {contents.source}" * bool(contents.source))
    yield from map(wr.P, contents.lead)
    yield wr.UnorderedList([f"{name}: {value}" for name, value in contents.facts.items()])
    for section in contents.sections:
        yield wr.H2(section.title)
        for block in section.blocks:
            if isinstance(block, Remarks):
                yield wr.H3(block.title + f" ({block.status})" * bool(block.status))
                yield wr.UnorderedList([*block.lines])
                continue
            yield wr.H3(block.title)
            if isinstance(block, Chart):
                width, height = block.sheet.size
                layout = wr.Layout(w=_GRID_WIDTH, h=3 + round(_GRID_WIDTH * height / max(width, 11)))
                yield grid(wr.MediaBrowser(media_keys=[tracking.figure_key(block.name)], num_columns=1, layout=layout))
            else:
                layout = wr.Layout(w=_GRID_WIDTH, h=min(16, 5 + len(block.frame)))
                yield grid(wr.WeavePanelSummaryTable(table_name=tracking.table_key(block.name), layout=layout))
            if block.caption:
                yield wr.P(block.caption)
