"""The text of the chat workloads. Changing it makes new figures incomparable with saved ones."""

EDITS = (
    """Rename the variable `t` to `total` in this function. Reply with the whole function.

```python
def summarize_orders(orders, tax_rate):
    t = 0.0
    skipped = []
    for order in orders:
        if order.status == "cancelled":
            skipped.append(order.number)
            continue
        for item in order.items:
            t += item.price * item.quantity
        if order.shipping is not None:
            t += order.shipping.cost
    return {"amount": round(t * (1 + tax_rate), 2), "skipped": skipped}
```""",
    """Fix the spelling in this paragraph and change nothing else. Reply with the corrected paragraph.

The ferry leaves the harbour at seven each morning and reaches the island a little before nine. Passengers who \
travel with a bicycle should arive twenty minutes early, because the lower deck is loaded first. In winter the \
crossing is sometimes cancelled becuase of high winds, and tickets are then valid for any sailing in the following \
week. A small kitchen on the upper deck sells soup, bread and coffee, but it does not acept cards once the boat is \
out of sight of land.""",
    """Change the limit to 50 in this query. Reply with the whole query.

```sql
SELECT customers.name, COUNT(orders.id) AS order_count, SUM(orders.amount) AS revenue
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.status <> 'cancelled' AND customers.country = 'Portugal'
GROUP BY customers.name
HAVING COUNT(orders.id) > 3
ORDER BY revenue DESC
LIMIT 20;
```""",
    """Rewrite this email with the meeting on Thursday instead of Tuesday. Keep everything else the same.

Dear Ms Okafor,

Thank you for sending the drawings for the new reading room. The committee will meet on Tuesday at ten o'clock in \
the old library to go through them. Please bring the samples of flooring that we discussed, together with an \
estimate for the shelves along the north wall. If the time does not suit you, let me know by the end of the week and \
I will look for another.

With best wishes,
Daniel Marsh""",
    """Rename the function `fetchRows` to `loadRows` in this code. Reply with the whole code.

```javascript
async function fetchRows(table, page) {
  const response = await fetch(`/api/${table}?page=${page}`);
  if (!response.ok) {
    throw new Error(`Request failed with status ${response.status}`);
  }
  const body = await response.json();
  return body.rows.filter((row) => !row.deleted);
}

async function showPage(table, page) {
  const rows = await fetchRows(table, page);
  document.querySelector("#count").textContent = rows.length;
}
```""",
)

QUESTIONS = (
    "Why do the leaves of many trees change colour in autumn?",
    "Tell me a short story about a lighthouse keeper who receives an unexpected letter.",
    "What should someone think about before moving from a large city to a village?",
    "Explain how the printing press changed everyday life in Europe.",
    "Describe a busy market on a rainy morning, with its sounds and smells.",
)
