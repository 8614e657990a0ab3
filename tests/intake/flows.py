"""What ptcap decodes, in the form that the judges give."""

from array import array

from ptcap import decode


def decoded(session):
    """{tid: the address of each instruction}, and the kinds of the gaps."""
    flows, gaps = {}, []
    for event in decode.instructions(session):
        if isinstance(event, decode.Gap):
            gaps.append(event.kind)
        else:
            flows.setdefault(event.tid, array("Q")).append(event.address)
    return flows, gaps


def blocks(session):
    """As exact, and quicker: each thread's blocks with their code's place, and its gaps."""
    flows = {}
    for event in decode.blocks(session):
        is_gap = isinstance(event, decode.Gap)
        item = event.kind if is_gap else (event.address, event.size, event.function)
        flows.setdefault(event.tid, []).append(item)
    return flows
