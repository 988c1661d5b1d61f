/* The Python module: it lists the instruction sets that work here, and runs arrays of calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <string.h>

#include "call.h"
#include "pool.h"
#include "processor.h"

static InstructionSet usable[MAX_SETS];
static int usable_count;

static const Kernels *kernels_named(const char *name) {
    for (int i = 0; i < usable_count; i++)
        if (!strcmp(name, usable[i].name)) return usable[i].kernels;
    return NULL;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(usable_count);
    for (int i = 0; names && i < usable_count; i++) PyList_SetItem(names, i, PyUnicode_FromString(usable[i].name));
    return names;
}

static PyObject *has_shorts(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    const Kernels *kernels = kernels_named(name);
    return kernels ? PyBool_FromLong(kernels->has_shorts) : PyErr_Format(PyExc_ValueError, "this processor cannot run %s", name);
}

/* Gives Python each field's name, offset and `struct` code, so that it keeps no copy of the layout. */
static PyObject *call_fields(PyObject *module, PyObject *unused) {
#define F(name) {#name, offsetof(Call, name), _Generic((Call){0}.name, int32_t: 'i', float: 'f', size_t: 'L', default: 'P')}
    static const struct {
        const char *name;
        int offset, code;
    } fields[] = {
        F(x), F(residual), F(bias), F(out), F(weight), F(indices), F(choices), F(keys), F(values), F(latents),
        F(rotary), F(query_norm), F(key_norm), F(value_norm), F(slopes), F(sinks), F(query_scales), F(slots),
        F(pages), F(parents), F(ahead), F(spans), F(states), F(state_slots), F(gates), F(rates), F(skip), F(expert_scales),
        F(up), F(ranks),
        F(format.levels), F(format.bits), F(format.group), F(format.has_offsets), F(format.scale_type),
        F(format.is_float), F(format.steps), F(format.zero_points), F(format.value_bits), F(layer_stride),
        F(head_stride), F(page_stride), F(down_stride), F(up_stride),
        F(op), F(type), F(rows), F(width), F(out_width), F(centered), F(activation),
        F(parts), F(part_step), F(matrices), F(outputs), F(inputs), F(int8_activations), F(sigmoid), F(groups),
        F(chosen_groups), F(group_top), F(normalized), F(heads), F(kv_heads), F(head_dim), F(window), F(latent),
        F(rotated), F(shares_kv), F(first_column), F(gate_width), F(taps), F(value_dim), F(eps), F(scale),
        F(softcap), F(alpha), F(limit),
    };
    const int count = sizeof fields / sizeof *fields;
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        PyList_SetItem(list, i, Py_BuildValue("siC", fields[i].name, fields[i].offset, fields[i].code));
    return list;
}

static PyObject *run(PyObject *module, PyObject *args) {
    static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
    Py_buffer calls;
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "y*si", &calls, &name, &threads)) return NULL;
    const Kernels *kernels = kernels_named(name);
    if (!kernels || calls.len % sizeof(Call)) {
        PyBuffer_Release(&calls);
        return PyErr_Format(PyExc_ValueError, "this build cannot run these calls with %s", name);
    }
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&pool_lock);
    pool_use(threads);
    for (size_t i = 0; i < calls.len / sizeof(Call); i++) kernels->run((const Call *)calls.buf + i);
    pthread_mutex_unlock(&pool_lock);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&calls);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The sets that this processor runs, best first."},
    {"has_shorts", has_shorts, METH_VARARGS, "Whether a set wants bfloat16 weights as 16-bit integers."},
    {"call_fields", call_fields, METH_NOARGS, "The (name, offset, code) of each field of a call."},
    {"run", run, METH_VARARGS, "run(calls, instruction_set, threads)"},
    {0},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", .m_size = -1, .m_methods = methods};
    usable_count = find_usable(usable);
    return PyModule_Create(&definition);
}
