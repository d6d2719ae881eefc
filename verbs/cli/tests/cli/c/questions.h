/*
 * Programs that put questions to whatever device there is, and print one line for each: `name: answer`.
 *
 * They judge nothing. The test runs them on xroce and on rxe, and compares the lines. So an answer holds no
 * number that may differ between two good devices. Each question has a process of its own, in which a crash
 * or a hang is one more answer.
 *
 * `PROGRAM ADDRESS [NAME]` asks them all, or those whose name starts with NAME. ADDRESS is the device's.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_QUESTIONS = 256, QUESTION_SECONDS = 40 };

static struct {
	const char *name;
	void (*ask)(void);
} questions[MAX_QUESTIONS];
static int question_count;
static const char *own_address;

/* Defines a question. They are asked in the order of the file. */
#define QUESTION(name) \
	static void name(void); \
	__attribute__((constructor(1000 + __LINE__))) static void add_##name(void) \
	{ \
		questions[question_count++] = (typeof(*questions)){ #name, name }; \
	} \
	static void name(void)

/* Adds words to the answer. */
#define SAY(...) (putchar(' '), printf(__VA_ARGS__), fflush(stdout))
/* Ends the answer if a step towards the question fails. */
#define NEED(condition) ((condition) ? (void)0 : (SAY("cannot %s (%s)", #condition, code_name(errno)), _exit(0)))

static inline const char *code_name(int code)
{
	return code == 0 ? "ok" : strerrorname_np(code) ?: "no error number";
}

/* The outcome of a call that returns its error, of one that returns -1, and of one that returns null. */
#define SAY_CODE(call) SAY("%s", code_name(call))
#define SAY_ERRNO(call) SAY("%s", code_name((call) ? errno : 0))
#define SAY_MADE(call) SAY_ERRNO(!(call))

int main(int count, char **arguments)
{
	own_address = arguments[1];
	for (int index = 0; index < question_count; index++) {
		const char *name = questions[index].name;
		if (count > 2 && strncmp(name, arguments[2], strlen(arguments[2])))
			continue;
		printf("%s:", name);
		fflush(stdout);
		if (fork() == 0) {
			alarm(QUESTION_SECONDS);
			questions[index].ask();
			_exit(0);
		}
		int status;
		wait(&status);
		if (WIFSIGNALED(status))
			SAY("%s", WTERMSIG(status) == SIGALRM ? "hangs" : "crashes");
		putchar('\n');
	}
	return 0;
}
