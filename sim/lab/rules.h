// What verb-rules and cm-rules share: printing the outcome of a case, and waiting.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
// Ends the program if a step fails that only prepares a case.
#define MUST(step) \
	((step) ? (void)0 : (fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #step), exit(1)))

// How long to wait for something that should come, and for something that should not.
enum { PATIENCE_MS = 10000, QUIET_MS = 100 };

static const char *group;
static const char *const state_names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "UNKNOWN"};

// Formats into one of a few buffers, which are reused in turn.
__attribute__((format(printf, 1, 2))) static const char *text(const char *format, ...)
{
	static char buffers[16][512];
	static unsigned next;
	char *buffer = buffers[next++ % COUNT(buffers)];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(buffer, sizeof *buffers, format, arguments);
	va_end(arguments);
	return buffer;
}

static void say(const char *name, const char *outcome)
{
	printf("%s/%s: %s\n", group, name, outcome);
}

static const char *error_name(int error)
{
	return error == 0 ? "ok" : error < 0 ? text("%d", error) : strerrorname_np(error);
}

static void status(const char *name, int error)
{
	say(name, error_name(error));
}

static void set_blocking(int fd, bool blocks)
{
	MUST(!fcntl(fd, F_SETFL, blocks ? 0 : O_NONBLOCK));
}

static bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}
