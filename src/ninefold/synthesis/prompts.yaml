# Each request has worked examples, without which a small model ignores the form.
texts:
  - &canal >-
    A canal lock lifts boats between two levels of water. The boat enters a chamber, and the gates close behind it.
    Sluices called paddles then let water in until the levels match. The Caen Hill flight has 29 locks.
  - &violin >-
    The violin has four strings, tuned in fifths. Its top is carved from spruce and its back from maple. Players rub
    rosin on the bow so that the hair grips the strings.

subject:
  system: You name the broad subject of a text, in one to three words.
  user: "Text: {text}\nWhat is its subject?"
  examples:
    - {text: *canal, reply: canals}
    - {text: *violin, reply: violins}

concepts:
  system: You list the narrower concepts that a text mentions within a topic, with commas between. If there are none, say none.
  user: "Text: {text}\nList up to five narrower concepts within {topic}."
  examples:
    - {text: *canal, topic: canals, reply: "canal lock, chamber, gates, paddles"}
    - {text: *violin, topic: violins, reply: "strings, spruce, rosin, bow"}

question:
  system: You write one quiz question about a text. It makes sense without the text. Its answer is a few words copied from the text.
  user: "Text: {text}\nWrite a question about {topic} that this sentence answers: {sentence}"
  examples:
    - text: *canal
      topic: paddles
      sentence: Sluices called paddles then let water in until the levels match.
      reply: "Question: What are the sluices that let water into a canal lock called?\nAnswer: paddles"
    - text: *violin
      topic: maple
      sentence: Its top is carved from spruce and its back from maple.
      reply: "Question: Which wood is the back of a violin carved from?\nAnswer: maple"
    - text: *canal
      topic: Caen Hill
      sentence: The Caen Hill flight has 29 locks.
      reply: "Question: How many locks does the Caen Hill flight have?\nAnswer: 29"

answer:
  system: You answer a question with a few words copied from the text.
  user: "Text: {text}\nQuestion: {question}"
  examples:
    - {text: *canal, question: "What does a boat enter in a canal lock?", reply: a chamber}
    - {text: *violin, question: "What do players rub on a violin bow?", reply: rosin}
