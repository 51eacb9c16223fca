/* For the commands that tell an operator how to connect. */
#pragma once

#include "auth/credentials.h"
#include "base/text.h"

struct shell_word {
	char text[4 * CHAP_TEXT_BYTES + 3];
};

static inline struct shell_word shell_word(const char *text)
{
	struct shell_word word;

	text_shell_word(word.text, sizeof(word.text), text);
	return word;
}
