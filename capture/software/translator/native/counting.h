/*
 * Translations for a fork server. They write no log: each edge of covered code adds to a bitmap.
 *
 * Their unit has a base of 0, and serves all the forks of one process. Code that may differ among
 * those, or change, is reached only through landings that compare it with their own copy.
 */
#pragma once
#include "block.h"
#include "counting_layout.h"

/* Covered code: the fields of counting.py's Covered. */
struct covered {
    uint64_t start, end;
    uint64_t offset; /* of `start`, in its file */
    uint64_t salt;
};

struct counting {
    const struct covered *covered;
    size_t count;
    bool is_checked; /* whether the code being translated is of the kind that may differ */
};

struct source;

/* Gives `ip` a landing if it needs one, and the translation of `block` unless that is NULL. */
void translate_counting(struct unit *unit, const struct source *source, uint64_t ip,
                        bool needs_landing, const struct block *block);
