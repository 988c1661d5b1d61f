/* Choosing a row's experts, and adding up their results. The products between are linear.h's. */

/* Gives the first of the best that is not yet taken, and takes it. Always in range, NaN or not. */
INLINE int take_best(const float *merits, bool *taken, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || merits[i] > merits[best])) best = i;
    taken[best] = true;
    return best;
}

INLINE void close_worse_groups(const Call *c, float *merits) {
    const int size = c->width / c->groups;
    float totals[c->groups];
    bool counted[c->width], open[c->groups];
    memset(counted, 0, sizeof counted);
    memset(open, 0, sizeof open);
    for (int group = 0, first = 0; group < c->groups; group++, first += size) {
        totals[group] = 0;
        for (int i = 0; i < c->group_top; i++)
            totals[group] += merits[first + take_best(merits + first, counted + first, size)];
    }
    for (int i = 0; i < c->chosen_groups; i++) take_best(totals, open, c->groups);
    for (int i = 0; i < c->width; i++)
        if (!open[i / size]) merits[i] = -INFINITY;
}

/* From logits to `parts` experts in `choices`, and their shares in `out`. */
KERNEL void route_row(const void *call, int row) {
    const Call *c = call;
    const int count = c->width;
    const float *logits = c->x + (size_t)row * count;
    float scores[count], merits[count], peak = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int i = 0; i < count; i++)
        sum += scores[i] = c->sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
    for (int i = 0; i < count; i++) {
        if (!c->sigmoid) scores[i] /= sum;
        merits[i] = c->bias ? scores[i] + c->bias[i] : scores[i];
    }
    if (c->chosen_groups < c->groups) close_worse_groups(c, merits);

    int32_t *choices = c->choices + (size_t)row * c->parts;
    float *shares = c->out + (size_t)row * c->parts, total = 1e-20f;
    bool taken[count];
    memset(taken, 0, sizeof taken);
    for (int i = 0; i < c->parts; i++) total += shares[i] = scores[choices[i] = take_best(merits, taken, count)];
    for (int i = 0; i < c->parts; i++) shares[i] = (c->normalized ? shares[i] / total : shares[i]) * c->scale;
    for (int i = 0; c->expert_scales && i < c->parts; i++) shares[i] *= c->expert_scales[choices[i]];
}

/* The sum of a row's parts, each times its share in `weight`. */
KERNEL void combine_row(const void *call, int row) {
    const Call *c = call;
    const int width = c->out_width;
    const float *x = c->x + (size_t)row * c->width, *shares = (const float *)c->weight + (size_t)row * c->parts;
    for (int i = 0; i < width; i += LANES) {
        const size_t at = (size_t)row * width + i;
        Floats sum = {0};
        for (int part = 0; part < c->parts; part++) sum += load_upto(x + part * width + i, width - i) * shares[part];
        store_upto(c->out + at, c->residual ? sum + load_upto(c->residual + at, width - i) : sum, width - i);
    }
}
