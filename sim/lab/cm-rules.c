// Tries the rules of librdmacm, and bad input. It prints "CASE: OUTCOME" for each case and judges
// nothing, so that `compare-rules` can compare two libraries' outputs. Both ends of a connection are in
// this process, except where the peer is to die.
// Usage: cm-rules ADDRESS PEER [GROUP...]     (default: every group)
// ADDRESS is the port's own, in a /24 where nobody has host number 99. PEER is a shell command that
// runs this program again, on any card of the fabric.
#define _GNU_SOURCE
#include "cm-rules/common.h"

#include "cm-rules/addresses.h"
#include "cm-rules/connections.h"
#include "cm-rules/datagrams.h"
#include "cm-rules/peers.h"
#include "cm-rules/states.h"

#define GROUP(name) {#name, name}
static const struct {
	const char *name;
	void (*run)(void);
} groups[] = {
	GROUP(binding), GROUP(resolving), GROUP(options), GROUP(states), GROUP(parameters),
	GROUP(private_data), GROUP(refusals), GROUP(abandoning), GROUP(ending), GROUP(synchronous),
	GROUP(lookups), GROUP(multicast), GROUP(exiting_peer), GROUP(killed_peer),
};

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	MUST(argc >= 3 && inet_aton(argv[1], &own));
	if (!strcmp(argv[2], "--peer"))
		return be_peer(argv + 3);
	peer_command = argv[2];
	absent.s_addr = htonl((ntohl(own.s_addr) & ~0xff) | 99);
	for (size_t i = 0; i < sizeof pattern; i++)
		pattern[i] = i + 1;
	for (size_t i = 0; i < COUNT(groups); i++) {
		bool is_chosen = argc == 3;
		for (int arg = 3; arg < argc; arg++)
			is_chosen |= !strcmp(argv[arg], groups[i].name);
		group = groups[i].name;
		if (is_chosen)
			groups[i].run();
		destroy_all();
	}
	return 0;
}
