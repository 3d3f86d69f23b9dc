"""Prints patches.md, from the table that the doctor applies. `make docs` stores it."""

from lightning_gpu_doctor._probes.patch_table import PATCHES, SETTINGS

INTRODUCTION = """\
# What is patched

This is every change that the doctor makes to other people's code. `make docs` writes this page from \
`_probes/patch_table.py`, and the doctor applies nothing that is not in that table.

A wrapper makes the original call once, with the same objects, and gives back its result or its exception. \
The last column has the exceptions to that. A traceback shows one more frame. A wrapper is taken back when \
the run ends. If somebody has wrapped it in turn, theirs stays, and ours only passes calls through.

A library's rows apply only if the script has imported it. Where a subclass overrides a method, \
its method is the one that is wrapped."""


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def page():
    blocks = [INTRODUCTION]
    for under in dict.fromkeys(row.under for row in PATCHES):
        wrapped = [
            (
                f"`{row.owner.replace(':', '.')}`",
                ", ".join(f"`{name}`" for name in row.names.split()),
                row.purpose,
                row.differs,
            )
            for row in PATCHES
            if row.under == under
        ]
        blocks += [f"## {under}", table(["In", "Wrapped", "Why", "What differs"], wrapped)]
        if others := [(what, why) for where, what, why in SETTINGS if where == under]:
            blocks.append(table(["Also", "Why"], others))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
