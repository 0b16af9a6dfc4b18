// Tries the rules of the verbs, and bad input, on port 1 of the first device, which must be active.
// It prints "CASE: OUTCOME" for each case and judges nothing, so that `compare-rules` can compare two
// drivers' outputs. All traffic loops back to the same port.
// Usage: verb-rules [GROUP...]     (default: every group)
#define _GNU_SOURCE
#include "verb-rules/common.h"

#include "verb-rules/events.h"
#include "verb-rules/objects.h"
#include "verb-rules/requests.h"
#include "verb-rules/transitions.h"

#define GROUP(name) {#name, name}
static const struct {
	const char *name;
	void (*run)(void);
} groups[] = {
	GROUP(transitions), GROUP(ranges), GROUP(round_trips), GROUP(sizes), GROUP(busy), GROUP(handles),
	GROUP(regions), GROUP(signalling), GROUP(bad_posts), GROUP(lists), GROUP(datagrams),
	GROUP(failures), GROUP(shared_cq), GROUP(shared_rq), GROUP(draining), GROUP(migration),
	GROUP(cq_resizing), GROUP(channels), GROUP(multicast), GROUP(cq_overrun),
};

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (size_t i = 0; i < COUNT(groups); i++) {
		bool is_chosen = argc == 1;
		for (int arg = 1; arg < argc; arg++)
			is_chosen |= !strcmp(argv[arg], groups[i].name);
		if (!is_chosen)
			continue;
		// Closing the context destroys whatever the group has left, so no group affects the next.
		group = groups[i].name;
		open_context();
		groups[i].run();
		status("close", ibv_close_device(context));
	}
	return 0;
}
