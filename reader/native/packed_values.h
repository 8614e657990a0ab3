/* The packed form of values' records, which docs/session-format.md describes.
 *
 * The software backend packs them, and values.c unpacks them.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#define MODELS 16      /* a record is compared with the last that had its id, modulo this */
#define MODEL_WORDS 32 /* further words are compared with those this many before them */

struct __attribute__((packed)) block_head {
    uint32_t size, plain_size; /* of what follows, and of the records that it gives */
    int64_t base;              /* the key that the first step is from */
    int64_t least, most;       /* of its keys. A record with a lesser one does not count. */
};

struct models {
    uint64_t words[MODELS][MODEL_WORDS];
};

/* Writes 8 bytes, and returns how many of them are needed. */
static inline unsigned put_short(uint8_t *out, uint64_t word)
{
    memcpy(out, &word, sizeof word);
    return (71 - __builtin_clzll(word | 1)) / 8 - !word;
}

/* The bits that differ from the model, which the word replaces. */
static inline uint64_t change_of(uint64_t *model, uint64_t word)
{
    uint64_t change = *model ^ word;

    *model = word;
    return change;
}

/* The word of an entry at `at`, which is a half if the entry ends there. */
static inline uint64_t entry_word(const uint8_t *entry, uint32_t at, uint32_t size)
{
    uint64_t word;

    memcpy(&word, entry + (at + 8 > size ? size - 8 : at), sizeof word);
    return at + 8 > size ? word >> 32 : word;
}

/* `head` takes the place of the entry's first word. `size` is at least 8, and a multiple of 4. */
static inline uint8_t *pack_record(uint8_t *out, struct models *models, uint64_t step,
                                   uint64_t head, const uint8_t *entry, uint32_t size)
{
    uint8_t id = head >> 24, *sizes = out + 1;
    uint64_t *model = models->words[id % MODELS];
    unsigned first, second;

    *out = id;
    first = put_short(out += 2, step);
    second = put_short(out += first, change_of(model, head));
    *sizes = first | second << 4;
    out += second;
    for (uint32_t at = 8; at < size; at += 16) {
        sizes = out++;
        first =
            put_short(out, change_of(&model[at / 8 % MODEL_WORDS], entry_word(entry, at, size)));
        out += *sizes = first;
        if (at + 8 < size) {
            uint64_t word = entry_word(entry, at + 8, size);
            out += second = put_short(out, change_of(&model[(at / 8 + 1) % MODEL_WORDS], word));
            *sizes = first | second << 4;
        }
    }
    return out;
}
