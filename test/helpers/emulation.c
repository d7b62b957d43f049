// Runs one launch of the kernel `item`. It reads a job as emulation.py writes it, and then writes
// the job's blocks of memory back. Each block, and the scratch memory, ends at a guard page.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void item(char **table, int64_t *record, int64_t number, char *scratch);

static void read_exactly(void *into, int64_t bytes) {
    if (bytes && fread(into, bytes, 1, stdin) != 1) exit(2);
}

static int64_t word(void) {
    int64_t value;
    read_exactly(&value, sizeof value);
    return value;
}

static char *guarded(int64_t bytes) {
    int64_t page = getpagesize(), whole = (bytes + page - 1) / page * page;
    char *start = mmap(0, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + whole, page, PROT_NONE)) exit(3);
    return memset(start + whole - bytes, 0xFF, bytes);
}

int main(void) {
    int64_t items = word();
    char *scratch = guarded(word());
    int64_t block_count = word();
    int64_t buffer_count = word();
    int64_t number_count = word();
    int64_t lengths[block_count], record[buffer_count + number_count];
    char *blocks[block_count], *table[buffer_count];
    for (int64_t i = 0; i < block_count; i++) {
        lengths[i] = word();
        blocks[i] = guarded(lengths[i]);
    }
    for (int64_t i = 0; i < buffer_count; i++) {
        char *block = blocks[word()];
        table[i] = block + word();
        record[i] = i;
    }
    for (int64_t i = 0; i < number_count; i++) record[buffer_count + i] = word();
    for (int64_t i = 0; i < block_count; i++) read_exactly(blocks[i], lengths[i]);
    for (int64_t i = 0; i < items; i++) item(table, record, i, scratch);
    for (int64_t i = 0; i < block_count; i++) fwrite(blocks[i], 1, lengths[i], stdout);
    return 0;
}
