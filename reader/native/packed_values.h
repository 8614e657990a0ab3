/* The packed form of values' records, which session/values.py specifies.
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

/* Writes 8 bytes, and returns how many of them are needed. AMD's `bsr` is slow, hence the swap. */
static inline unsigned put_short(uint8_t *out, uint64_t word)
{
    memcpy(out, &word, sizeof word);
    return word ? 8 - (unsigned)__builtin_ctzll(__builtin_bswap64(word)) / 8 : 0;
}

/* Packs a word as the bits in which it differs from its model, which it then becomes. */
static inline unsigned put_change(uint8_t *out, uint64_t *model, uint64_t word)
{
    uint64_t change = *model ^ word;

    *model = word;
    return put_short(out, change);
}

static inline uint64_t word_of(const uint8_t *at)
{
    uint64_t word;

    memcpy(&word, at, sizeof word);
    return word;
}

/* The word at `at`, of which an entry of `size` bytes may have only the first half. */
static inline uint64_t last_word(const uint8_t *entry, size_t at, size_t size)
{
    return word_of(entry + size - 8) >> (at + 8 > size ? 32 : 0);
}

/* `head` takes the place of the entry's first word. `size` is at least 8, and a multiple of 4. */
static inline __attribute__((always_inline)) uint8_t *pack_record(uint8_t *out,
                                                                  struct models *models,
                                                                  uint64_t step, uint64_t head,
                                                                  const uint8_t *entry, size_t size)
{
    uint8_t id = head >> 24;
    uint64_t *model = models->words[id % MODELS];
    unsigned first, second;
    size_t at = 8;

    out[0] = id;
    if (step <= UINT8_MAX && head == *model) { /* the usual case */
        out[1] = first = step != 0, second = 0;
        out[2] = step;
    } else {
        first = put_short(out + 2, step);
        second = put_change(out + 2 + first, model, head);
        out[1] = first | second << 4;
    }
    for (out += 2 + first + second; at + 8 < size; at += 16, out += 1 + first + second) {
        uint64_t next = at + 16 < size ? word_of(entry + at + 8) : last_word(entry, at + 8, size);

        first = put_change(out + 1, &model[at / 8 % MODEL_WORDS], word_of(entry + at));
        second = put_change(out + 1 + first, &model[(at / 8 + 1) % MODEL_WORDS], next);
        *out = first | second << 4;
    }
    if (at >= size)
        return out;
    *out = first = put_change(out + 1, &model[at / 8 % MODEL_WORDS], last_word(entry, at, size));
    return out + 1 + first;
}
