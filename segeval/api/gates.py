"""Entry point for evaluating gates on stored results."""

from __future__ import annotations

from segeval.aggregation.summary import Verdict
from segeval.analysis.gates import apply_gates, validate_gates
from segeval.api.arguments import ResultsLike, as_results
from segeval.errors import ProtocolError
from segeval.protocol.loading import ProtocolLike, with_keys, with_sections
from segeval.results.results import Results


def gate(
    results: ResultsLike, protocol: ProtocolLike = None, *, baseline: ResultsLike | None = None
) -> Verdict:
    """Evaluate gates on existing results, without scoring again.

    Args:
        results: A `Results` object, or a results directory.
        protocol: A protocol whose `gates` replace those of `results` and whose `accept_findings`
            extend theirs. Its other keys are not read. None uses the gates of `results`.
        baseline: Earlier results, or their directory, for gates that compare with a baseline.

    Returns:
        The verdict. `passed` is True if every check passed, `checks` lists the checks, and
        `to_dict()` returns what `segeval gate --json` prints.

    Raises:
        ProtocolError: If there are no gates, or a gate matches no metric or structure.
        UsageError: If results cannot be loaded, or `baseline` is not comparable with `results`.
    """
    loaded = replace_gates(as_results(results), protocol)
    verdict = evaluate_gates(loaded, None if baseline is None else as_results(baseline))
    assert verdict
    return verdict


def replace_gates(results: Results, protocol: ProtocolLike) -> Results:
    """Return `results` with the `gates` of `protocol`, and with its `accept_findings` added."""
    gate_protocol = with_sections(results.protocol, protocol, ["gates", "accept_findings"])
    accepted = (*results.protocol.accept_findings, *gate_protocol.accept_findings)
    return results.replace_statistics(protocol=with_keys(gate_protocol, accept_findings=accepted))


def evaluate_gates(
    results: Results, baseline: Results | None, *, may_lack_gates: bool = False
) -> Verdict | None:
    """Evaluate the gates of `results`. With none and `may_lack_gates`, only validate `baseline`."""
    if gates := results.protocol.gates:
        return apply_gates(gates, results, baseline)
    if may_lack_gates:
        validate_gates((), results.protocol, None, baseline)
        return None
    advice = "Add some under 'gates:'."
    if results.statistics.skipped_gates:
        advice = "These results were made with --no-gates, so give them with --config."
    raise ProtocolError(f"The protocol has no gates, so nothing would be checked. {advice}")
