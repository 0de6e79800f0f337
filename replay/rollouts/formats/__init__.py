"""The wire formats. `streams` gathers whole responses, and `choices` or `frameworks` reads each sample of one."""
