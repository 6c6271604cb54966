/* The index's hash table from key to slot, probed for a whole prompt at once.
 *
 * A dict waits for one cache miss after another, so it slows down as it grows. Here the buckets
 * of later keys are prefetched. A bucket is a 32-bit hash above a 32-bit slot, or 0 when empty.
 * key_index.py owns the memory and never lets the table fill. */
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { FIND, INSERT, REMOVE };
enum { KEY_BYTES = 16, PREFETCH_KEYS = 16 };

static uint64_t fold(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Clients choose keys, and they need not look random. */
static uint32_t hash(const char *key, uint64_t seed) {
    uint64_t half[2];
    memcpy(half, key, KEY_BYTES);
    return fold(fold(half[0] ^ seed, 0x9e3779b97f4a7c15) ^ half[1], 0xd6e8feb86659fd93);
}

/* Empties a bucket and moves up those that probed past it, so that no tombstone stays. */
static void close_gap(uint64_t *buckets, size_t mask, size_t gap) {
    for (size_t at = (gap + 1) & mask; buckets[at]; at = (at + 1) & mask) {
        size_t from_home = (at - (buckets[at] >> 32)) & mask;
        if (from_home >= ((at - gap) & mask)) buckets[gap] = buckets[at], gap = at;
    }
    buckets[gap] = 0;
}

static void probe_all(int action, uint64_t *buckets, size_t mask, const char *key_by_slot,
                      uint64_t seed, const char *keys, int64_t *slots, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *key = keys + i * KEY_BYTES;
        if (i + PREFETCH_KEYS < count)
            __builtin_prefetch(&buckets[hash(key + PREFETCH_KEYS * KEY_BYTES, seed) & mask]);

        uint64_t tag = hash(key, seed);
        size_t at = tag & mask, slot;
        while ((slot = (uint32_t)buckets[at])
               && (buckets[at] >> 32 != tag || memcmp(key_by_slot + slot * KEY_BYTES, key, KEY_BYTES)))
            at = (at + 1) & mask;

        if (action == INSERT && !slot) buckets[at] = tag << 32 | slots[i];
        else slots[i] = slot;
        if (action == REMOVE && slot) close_gap(buckets, mask, at);
    }
}

static PyObject *probe(PyObject *module, PyObject *arguments) {
    int action;
    unsigned long long seed;
    Py_buffer buckets, key_by_slot, keys, slots;
    if (!PyArg_ParseTuple(arguments, "iw*y*Ky*w*", &action, &buckets, &key_by_slot, &seed, &keys,
                          &slots))
        return NULL;
    size_t count = slots.len / sizeof(int64_t);
    int matched = (size_t)keys.len == count * KEY_BYTES;
    if (matched)
        probe_all(action, buckets.buf, buckets.len / sizeof(uint64_t) - 1, key_by_slot.buf, seed,
                  keys.buf, slots.buf, count);
    PyBuffer_Release(&buckets);
    PyBuffer_Release(&key_by_slot);
    PyBuffer_Release(&keys);
    PyBuffer_Release(&slots);
    if (!matched) return PyErr_Format(PyExc_ValueError, "keys and slots differ in number");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"probe", probe, METH_VARARGS,
     "Writes each key's slot, or 0, into `slots`. INSERT gives a new key the slot found there."},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_table", .m_methods = methods};

PyMODINIT_FUNC PyInit__table(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, FIND) || PyModule_AddIntMacro(module, INSERT)
                   || PyModule_AddIntMacro(module, REMOVE)))
        Py_CLEAR(module);
    return module;
}
