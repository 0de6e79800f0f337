"""Side-by-side measurements: `python -m benchmarks [NAME[:PART] ...]`.

Each benchmark is a module with `run(device)`, which returns or yields `Row`s, or better, parts. A part is a function
without arguments that returns a `Row` or yields several:

    def run(device):
        return [partial(dense, device), *(partial(wide, device, share) for share in (8, 2))]

These parts are called `dense`, `wide-8` and `wide-2`. One that fails, crashes or hangs loses only the rows that it had
still to give, whereas a failure in `run` itself ends the benchmark. So do the work in the parts.

With `--rehearse` every benchmark runs at toy sizes, to show that its code works. Choose each size with
`timing.sized(full, small)`. `models` builds models with random weights, and shrinks them for a rehearsal.
"""
