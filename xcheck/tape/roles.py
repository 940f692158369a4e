"""The roles of the operands of contractions, which every framework shares."""

from xcheck.tape.data import Role


def matmul_roles(left: int, right: int, transposed: tuple[bool, bool] = (False, False)) -> tuple[Role, ...]:
    """For `a @ b` with operands of these ranks, either of which may be transposed first."""

    def axes(rank: int, last_two: str, is_transposed: bool) -> str:
        return "i" if rank == 1 else "b" * (rank - 2) + last_two[:: -1 if is_transposed else 1]

    return (
        Role(0, "kernel", axes(left, "oi", transposed[0])),
        Role(1, "kernel", axes(right, "io", transposed[1])),
    )


def einsum_roles(equation: str, ranks: tuple[int, ...]) -> tuple[Role, ...]:
    written, arrow, result = equation.replace(" ", "").partition("->")
    terms = written.split(",")
    kept = set(result) if arrow else {letter for letter in written if written.count(letter) == 1} | {"."}
    roles = []
    for operand, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        others = "".join(terms[:operand] + terms[operand + 1 :])
        letters = term.replace("...", "." * (rank - len(term) + 3))
        axes = "".join("i" if c not in kept else "b" if c in others else "o" for c in letters)
        roles.append(Role(operand, "kernel", axes))
    return tuple(roles)
