/*
 * The keeper is what is left of the first server's process after an upgrade. It passes signals on
 * to the server of the day, and ends as that one ends.
 *
 * It outlives the version that it came from, so its arguments and messages are part of the
 * hand-over format. A message is one packet of text, and one that is not understood is ignored.
 */
#pragma once

#include <sys/types.h>

/* ferry keeper SOCKET LIFELINE PID */
#define KEEPER_COMMAND "keeper"

/* From the keeper. */
#define KEEPER_STOP "stop"
#define KEEPER_RELOAD "reload"
/* From a server that is about to exit. Its successor's process ID follows. */
#define KEEPER_FOLLOW "follow "

#define KEEPER_MESSAGE_BYTES 64

/*
 * `lifeline` is the write end of a pipe, which is only held open. Every other descriptor but the
 * standard three is closed.
 */
_Noreturn void keeper_run(int socket, int lifeline, pid_t server);

/* Takes the words after KEEPER_COMMAND. Returns only if no server has given them. */
void keeper_main(int argc, char **argv);
