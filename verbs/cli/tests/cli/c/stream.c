/* An echo server on plain TCP sockets, or with an address its client, which checks a megabyte. */
#include "fixture.h"

int main(int count, char **arguments)
{
	struct sockaddr_in address = { AF_INET, htons(SIDE_CHANNEL_PORT) };
	static uint8_t sent[10007], got[sizeof(sent)];
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	if (count == 1) {
		OK(bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, 1));
		OK(puts("listening") < 0 || fflush(stdout));
		int peer = accept(fd, NULL, NULL);
		for (ssize_t bytes; (bytes = read(peer, got, sizeof(got)));)
			CHECK(bytes > 0 && write(peer, got, bytes) == bytes);
		return close(peer) || close(fd);
	}
	address.sin_addr.s_addr = inet_addr(arguments[1]);
	OK(connect(fd, (struct sockaddr *)&address, sizeof(address)));
	for (int round = 0; round < 100; round++) {
		for (size_t offset = 0; offset < sizeof(sent); offset++)
			sent[offset] = pattern(round + offset);
		EQUAL(write(fd, sent, sizeof(sent)), sizeof(sent));
		CHECK(becomes_readable(fd, 1000 * PATIENCE_SECONDS));
		EQUAL(recv(fd, got, sizeof(got), MSG_WAITALL), sizeof(got));
		OK(memcmp(sent, got, sizeof(got)));
	}
	puts("echoed");
	return close(fd);
}
