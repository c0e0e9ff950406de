input: tickets.xlsx
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  messages:
    - {role: system, content: "Name each ticket's topic: billing, delivery or account."}
    - {role: user, content: "My parcel has not come."}
    - {role: assistant, content: delivery}
    - {role: user, content: "I forgot my password."}
    - {role: assistant, content: account}
    - {role: user, content: "You charged my card too much."}
    - {role: assistant, content: billing}
    - {role: user, content: "{{ body }}"}
  choices: [billing, delivery, account]
  params: {temperature: 0, max_tokens: 8}
output: ../../out/tickets/examples
