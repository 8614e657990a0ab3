"""Random C programs, a statement to a line, whose tests an optimiser can often foresee."""

import random


def source(seed):
    choose, lines = random.Random(seed), ["volatile int sink;", "#include <stdio.h>"]

    def value():
        return choose.choice(["a", "b", f"s[{choose.randrange(3)}]"])

    def block(depth, callees):
        for _ in range(choose.randint(1, 3)):
            kind = choose.randrange(9 if depth < 3 else 5)
            if kind == 0:
                lines.append(f'printf("{len(lines)} %d", {value()});')
            elif kind == 1:
                lines.append(f"sink = {value()} + {len(lines)};")
            elif kind == 2:
                lines.append(f"{choose.choice('ab')} = {choose.choice([value(), '97', 'a + b'])};")
            elif kind == 3 and callees:
                lines.append(f"a = {choose.choice(callees)}(s, {value()});")
            elif kind == 4 and depth:
                lines.append(f"return {value()} + {len(lines)};")
                return
            elif kind == 5:
                lines.append("for (int i = 0; i < (s[1] & 3); i++) {")
                block(depth + 1, callees)
                lines.append("}")
            elif kind > 5:
                lines.append(f"if ({value()} == {choose.randint(97, 99)}) {{")
                block(depth + 1, callees)
                if choose.randrange(3) == 0:
                    lines.append("} else {")
                    block(depth + 1, callees)
                lines.append("}")

    names = []
    for number in range(12):
        lines += [
            f"{choose.choice(['static ', ''])}int f{number}(char *s, int a) {{",
            "int b = *s;",
        ]
        for _ in range(choose.randint(1, 3)):
            block(0, names[-3:])
        lines += ["return a + b;", "}"]
        names.append(f"f{number}")
    lines += ["int main(int count, char **words) {"]
    lines += [f"sink = {name}(words[1], count + 95);" for name in names[1::2]]
    return "\n".join([*lines, "return 0;", "}", ""])
