"""Where the documents lie, when the GPU holds no tokens to tell. All micro-batches have the same ones."""

from megadeep.model import patterns
from megadeep.model.routes import Routes
from tests.standin.hollow.memory import is_hollow
from tests.standin.host_view import on_host


def answer_from(tokens):
    """`tokens` is a micro-batch on the host. All kernels are still launched, and all waits still made."""
    copy_to_host, find_offsets = Routes._on_host.func, patterns.document_offsets

    def offsets(hollow_tokens, slots, spec):
        if not is_hollow(found := find_offsets(hollow_tokens, slots, spec)):
            on_host(found).copy_(find_offsets(tokens, slots, spec))
        return found

    Routes._on_host.func = lambda routes: copy_to_host(routes).copy_(tokens)
    patterns.document_offsets = offsets
    # For long sequences, the host finds them itself, in its copy of the tokens.
    count_slots, find_bounds = patterns.document_slots, patterns.document_bounds
    patterns.document_slots = lambda copies, spec: count_slots([tokens], spec)
    patterns.document_bounds = lambda copy, spec: find_bounds(tokens, spec)
