/* A test double for librkllmrt.so. Build with -DRELEASE=123, 130 or 131 and -DVERSION='"1.2.3"'.
 *
 * Every call is appended to $STAND_IN_LOG as a line of JSON, with strings and buffers in hex.
 * Rows are $STAND_IN_WIDTH floats wide. The last "@word" in a prompt chooses how the run behaves.
 * Callbacks come from a thread of the library's own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char banner[] = "RKLLM SDK (version: " VERSION " | target: Linux | build: stand-in)";

enum { NORMAL, WAITING, FINISH, FAILED };
enum { PROMPT, TOKENS, EMBEDDINGS, MULTIMODAL };
enum { VOCABULARY = 5, MAX_BATCH = 4 };

typedef const char *Text;
typedef struct { Text start, end, content; } Markers;
typedef struct { float top_p, temperature, repeat, frequency, presence; int32_t mirostat; float tau, eta; } Knobs;
typedef struct { int32_t top_k; Knobs knobs; } Sampling;
typedef struct {
    Text model;
    int32_t context, new_tokens, top_k, n_keep;
    Knobs knobs;
#if RELEASE < 130
    bool skip_special, is_async;
    Markers markers;
#else
    bool skip_special, ignore_eos, is_async;
#endif
    struct { int32_t domain; int8_t flash, cpus; uint32_t mask; uint8_t batch; int8_t cross; uint8_t spare[104]; } more;
} Param;
typedef struct {
    Text prompt;
    float *rows;
    size_t tokens, images;
#if RELEASE >= 130
    Markers markers;
#endif
    size_t width, height;
#if RELEASE >= 130
    struct { float *rows; size_t tokens, frames, count; Markers markers; size_t width, height; } video;
#endif
#if RELEASE >= 131
    struct { float *rows; size_t tokens, count; Markers markers; } audio;
#endif
} Media;
typedef struct {
    Text role;
    bool thinking;
    int type;
    union { Text prompt; struct { void *data; size_t count; } array; Media media; };
} Input;
typedef struct {
    int mode;
    Text *lora;
    struct { int save; Text path; } *cache;
#if RELEASE >= 130
    Sampling *sampling;
#endif
    int keep_history;
#if RELEASE >= 130
    int32_t new_tokens;
#endif
} Infer;
typedef struct { const float *data; int width, count; } Rows;
typedef struct {
    Text text;
    int32_t id;
    Rows hidden, logits;
    struct { float prefill_ms; int prefill; float generate_ms; int generated; float memory; } perf;
} Result;
typedef int (*OnResult)(Result *, void *, int);
typedef struct {
    OnResult result; void *result_data;
    int (*tokenize)(void *, Text, int32_t, int32_t *, int32_t); void *tokenize_data;
    int (*embed)(void *, int32_t *, uint64_t, void *, uint64_t); void *embed_data;
} Callbacks;
typedef struct { Text path, name; float scale; } Adapter;
typedef struct { float *keys, *values, *mask; int32_t *positions; int count; } Cross;

typedef struct {
    Param param;
    Callbacks callbacks;
    Cross cross;
    Input *input;
    Infer *infer;
    atomic_int running, aborted;
    int cached, generated, limit, paused, code;
} Model;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *out;

static void begin(Text call) {
    pthread_mutex_lock(&log_lock);
    out = fopen(getenv("STAND_IN_LOG") ?: "/dev/null", "a");
    fprintf(out, "{\"call\": \"%s\", \"pid\": %d", call, getpid());
}
static void number(Text key, double value) { fprintf(out, ", \"%s\": %.6g", key, value); }
static void bytes(Text key, const void *data, size_t size) {
    fprintf(out, ", \"%s\": [\"", key);
    for (size_t at = 0; at < size; at++) fprintf(out, "%02x", ((const uint8_t *)data)[at]);
    fputs("\"]", out);
}
static void text(Text key, Text value) { if (value) bytes(key, value, strlen(value)); }
static void markers(Markers m) { text("start", m.start); text("end", m.end); text("content", m.content); }
static void sampling(int top_k, Knobs k) {
    number("top_k", top_k); number("top_p", k.top_p); number("temperature", k.temperature);
    number("repeat", k.repeat); number("frequency", k.frequency); number("presence", k.presence);
    number("mirostat", k.mirostat); number("tau", k.tau); number("eta", k.eta);
}
static int end(void) { fputs("}\n", out); fclose(out); pthread_mutex_unlock(&log_lock); return 0; }
static int width(void) { return atoi(getenv("STAND_IN_WIDTH") ?: "8"); }

Param rkllm_createDefaultParam(void) {
    return (Param){.context = 512, .new_tokens = -1, .top_k = 40, .knobs = {.9f, .8f, 1.1f, 0, 0, 0, 5, .1f},
                   .skip_special = true, .more = {.cpus = 4, .mask = 0xf0, .batch = 1}};
}

#if RELEASE < 130
int rkllm_init(Model **handle, Param *p, OnResult on_result) {
    Callbacks *callbacks = &(Callbacks){.result = on_result};
#else
int rkllm_init(Model **handle, Param *p, Callbacks *callbacks) {
#endif
    begin("init");
    text("model", p->model); number("context", p->context); number("new_tokens", p->new_tokens);
    number("n_keep", p->n_keep); sampling(p->top_k, p->knobs); number("skip_special", p->skip_special);
    number("is_async", p->is_async); number("domain", p->more.domain); number("flash", p->more.flash);
    number("cpus", p->more.cpus); number("mask", p->more.mask); number("batch", p->more.batch);
    number("cross", p->more.cross);
#if RELEASE < 130
    markers(p->markers);
#else
    number("ignore_eos", p->ignore_eos);
#endif
    end();
    Model *m = *handle = calloc(1, sizeof *m);
    if (strstr(p->model, "crashing.")) raise(SIGSEGV);
    if (strstr(p->model, "invalid.")) return puts("E rkllm: invalid rkllm model!"), -1;
    printf("I rkllm: max_context_limit: %d, npu_core_num: 3\n", strstr(p->model, "short.") ? 1024 : 16384);
    m->param = *p;
    m->callbacks = *callbacks;
    return 0;
}

static bool tell(Model *m, Result result, int state) {
    Result batch[MAX_BATCH];
    for (int slot = 0; slot < MAX_BATCH; slot++) batch[slot] = result, batch[slot].id += result.id < 0 ? 0 : 1000 * slot;
    m->paused = m->callbacks.result(batch, NULL, state) == 1;
    return !m->paused;
}

/* False once the run must end. As the real one may, it sends one more token after an abort. */
static bool say(Model *m, Text piece, int state) {
    if (m->paused || m->generated == m->limit) return false;
    bool aborted = m->aborted;
    return tell(m, (Result){.text = piece, .id = 100 + m->generated++}, state) && !aborted;
}

static void say_words(Model *m, Text words) {
    for (size_t size; *words; words += size) {
        size = 1 + strcspn(words + 1, " ");
        if (!say(m, strndupa(words, size), NORMAL)) return;
    }
}

static void log_run(Model *m, Input *in) {
    begin(m->param.is_async ? "run_async" : "run");
    text("role", in->role); number("thinking", in->thinking); number("type", in->type);
    number("mode", m->infer->mode); number("keep_history", m->infer->keep_history); number("cached", m->cached);
    if (m->infer->lora) text("lora", *m->infer->lora);
    if (m->infer->cache && m->infer->cache->save) text("save_cache", m->infer->cache->path);
    if (m->cross.count) bytes("cross_mask", m->cross.mask, 4 * m->cross.count);
    if (in->type == PROMPT || in->type == MULTIMODAL) text("prompt", in->prompt);
    if (in->type == TOKENS) bytes("ids", in->array.data, 4 * in->array.count);
    if (in->type == EMBEDDINGS) bytes("rows", in->array.data, 4 * in->array.count * width());
    if (in->type == MULTIMODAL) {
        Media *media = &in->media;
        bytes("rows", media->rows, 4 * media->images * media->tokens * width());
        number("images", media->images); number("tokens", media->tokens);
        number("width", media->width); number("height", media->height);
#if RELEASE < 130
        markers(m->param.markers);
#else
        markers(media->markers);
        bytes("video_rows", media->video.rows, 4 * media->video.count * media->video.frames * media->video.tokens * width());
        text("video_content", media->video.markers.content); number("frames", media->video.frames);
#endif
    }
#if RELEASE >= 130
    if (m->infer->sampling) sampling(m->infer->sampling->top_k, m->infer->sampling->knobs);
    number("new_tokens", m->infer->new_tokens);
#endif
    end();
}

/* Hidden states are twice the embeddings that came in; otherwise values count up from 0. */
static void send_rows(Model *m, int count) {
    int columns = m->infer->mode == 1 ? width() : VOCABULARY;
    float *data = malloc(4 * count * columns), *given = m->input->array.data;
    bool doubled = m->infer->mode == 1 && m->input->type == EMBEDDINGS;
    for (int at = 0; at < count * columns; at++) data[at] = doubled ? 2 * given[at] : at;
    Result result = {.id = -1};
    tell(m, result, NORMAL);
    *(m->infer->mode == 1 ? &result.hidden : &result.logits) = (Rows){data, columns, count};
    tell(m, result, NORMAL);
    memset(data, 0xff, 4 * count * columns);
    free(data);
}

static int use_callbacks(Model *m, Text prompt) {
    int32_t ids[4];
    float rows[4 * width()];
    int count = m->callbacks.tokenize(NULL, prompt, strlen(prompt), ids, 4);
    if (count < 0 || m->callbacks.embed(NULL, ids, count, rows, 4 * count * width())) return -1;
    begin("callbacks"); bytes("ids", ids, 4 * count); bytes("rows", rows, 4 * count * width());
    return end();
}

static void *work(void *model) {
    Model *m = model;
    Input *in = m->input;
    bool is_text = in->type == PROMPT || in->type == MULTIMODAL;
    int prefill = is_text ? (strlen(in->prompt) + 3) / 4 : in->array.count, last = FINISH;
    if (in->type == MULTIMODAL) prefill += in->media.images * in->media.tokens;
    Text script = (is_text ? strrchr(in->prompt, '@') : NULL) ?: "";
    if (in->type == EMBEDDINGS && *(float *)in->array.data == -1) script = "@wait";
    if (in->type == EMBEDDINGS && *(float *)in->array.data == -2) script = "@stall";
#define ASKED(word) (!strncmp(script, word, strlen(word)))
    if (m->param.is_async) usleep(20000); /* so that a buffer freed too early would show */
    for (int slot = 0; slot < m->param.more.batch; slot++) log_run(m, in + slot);
    if (ASKED("@segfault")) say(m, "Half", NORMAL), puts("E rkllm: out of NPU memory"), raise(SIGSEGV);
    if (ASKED("@hang")) for (say(m, "Half", NORMAL);;) pause();
    if (ASKED("@stall")) for (Text gate = getenv("STAND_IN_GATE"); access(gate, F_OK);) usleep(1000);
    if (ASKED("@wait")) while (!m->aborted) usleep(1000);
    if (ASKED("@dense")) prefill = m->param.context - 1;
    if (ASKED("@fail") || prefill > m->param.context || (m->callbacks.tokenize && use_callbacks(m, in->prompt))) {
        puts("E rkllm: prompt is too long");
        m->code = -1;
    } else if (ASKED("@error")) {
        say(m, "Half", NORMAL), last = FAILED;
    } else if (m->infer->mode) {
        send_rows(m, prefill);
    } else if (ASKED("@split")) {
        say(m, "caf\xc3", NORMAL), say(m, "\xa9 ", NORMAL);
        say(m, "\xf0\x9f", WAITING), say(m, "\xf0\x9f\x90\x88", NORMAL), say(m, "\xe2\x82", NORMAL);
    } else if (ASKED("@null")) {
        say(m, "a", NORMAL), say(m, NULL, NORMAL), m->callbacks.result(NULL, NULL, NORMAL), say(m, "b", NORMAL);
    } else if (ASKED("@count")) {
        for (char piece[16]; sprintf(piece, " %d", m->generated), say(m, piece, NORMAL);) usleep(2000);
    } else if (ASKED("@loop")) {
        while (say(m, " and again", NORMAL)) usleep(200);
    } else {
        say_words(m, ASKED("@say ") ? strndupa(script + 5, strcspn(script + 5, "~")) : " A fine day.");
    }
    m->cached = m->infer->keep_history || m->paused ? m->cached + prefill + m->generated : 0;
    if (!m->paused && !m->code) tell(m, (Result){.id = -1, .perf = {12, prefill, 34, m->generated, 56}}, last);
    m->running = 0;
    return NULL;
}

static pthread_t launch(Model *m, Input *input, Infer *infer) {
    if (atomic_exchange(&m->running, 1)) abort();
    m->input = input, m->infer = infer, m->limit = m->param.new_tokens;
    m->aborted = m->generated = m->paused = m->code = 0;
#if RELEASE >= 130
    if (infer->new_tokens > 0) m->limit = infer->new_tokens;
#endif
    pthread_t thread;
    pthread_create(&thread, NULL, work, m);
    return thread;
}

int rkllm_run(Model *m, Input *input, Infer *infer, void *data) {
    pthread_join(launch(m, input, infer), NULL);
    return m->code;
}
int rkllm_run_async(Model *m, Input *input, Infer *infer, void *data) { return pthread_detach(launch(m, input, infer)); }
int rkllm_abort(Model *m) { begin("abort"); end(); m->aborted = 1; return 0; }
int rkllm_is_running(Model *m) { return m->running; }
int rkllm_destroy(Model *m) {
    if (m->running) abort();
    free(m);
    begin("destroy");
    return end();
}
int rkllm_load_lora(Model *m, Adapter *a) {
    begin("load_lora"); text("path", a->path); text("name", a->name); number("scale", a->scale);
    return end() - (strstr(a->path, "invalid.") != NULL);
}
int rkllm_load_prompt_cache(Model *m, Text path) { begin("load_prompt_cache"); text("path", path); return end(); }
int rkllm_release_prompt_cache(Model *m) { begin("release_prompt_cache"); return end(); }
int rkllm_clear_kv_cache(Model *m, int keep_system, int *from, int *to) {
    begin("clear_kv_cache"); number("keep_system", keep_system);
    if (from) number("from", *from), number("to", *to);
    m->cached = from ? m->cached - (*to - *from) : 0;
    return end();
}
int rkllm_get_kv_cache_size(Model *m, int *sizes) {
    for (int slot = 0; slot < m->param.more.batch; slot++) sizes[slot] = m->cached;
    return 0;
}
int rkllm_set_chat_template(Model *m, Text system, Text prefix, Text postfix) {
    begin("set_chat_template"); text("system", system); text("prefix", prefix); text("postfix", postfix);
    return end();
}
int rkllm_set_function_tools(Model *m, Text system, Text tools, Text tag) {
    begin("set_function_tools"); text("system", system); text("tools", tools); text("tag", tag);
    return end();
}
int rkllm_set_cross_attn_params(Model *m, Cross *cross) {
    m->cross = *cross;
    begin("set_cross_attn_params"); number("count", cross->count); number("key", *cross->keys);
    number("value", *cross->values); bytes("ids", cross->positions, 4 * cross->count);
    return end();
}
